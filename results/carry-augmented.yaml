# Kept perturbations under augmentation, on seeds that chose nothing.
seed: [13, 14, 15]
grids:
  - method: [fatbn, fatbn-carry, fatbn-carry-view]
  - {method: fatbn, at_ratio: 1}
