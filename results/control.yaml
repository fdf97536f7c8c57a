# The control of the space `ablation` by itself, to set beside ablation.csv.
method: fedrbn-own
seed: [0, 1, 2]
grids:
  - {at_ratio: 0.2, at_domains: all}
  - {at_ratio: 1, at_domains: up-to-1}
