# The benchmark's FedRBN and FATBN rows, under the threat model of the paper's released code.
threat_model: released
method: [fedrbn, fatbn]
lambda: [1, 0.5]
grids:
  - {at_ratio: 1, at_domains: all}
  - {at_ratio: 0.2, at_domains: all}
  - {at_ratio: 1, at_domains: up-to-1}
