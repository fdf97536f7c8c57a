# The paper's Table 2: FedRBN against every baseline.
# FedRob is left out, with a notice, where the images are too large for it.
method: [fedrbn, fatavg-dbn, fatbn, fatavg, fatprox, fedrob]
# Only FedRBN reads λ.
lambda: [1, 0.5, 0]
grids:
  - {at_ratio: 1, at_domains: all}
  - {at_ratio: 0.2, at_domains: all}
  # The first domain: MNIST in Digits, and real in DomainNet.
  - {at_ratio: 1, at_domains: up-to-1}
