# Kept perturbations between their two yardsticks, on seeds that chose nothing.
seed: [10, 11, 12]
grids:
  - method: [fatbn, fatbn-carry]
  - {method: fatbn, at_ratio: 1}
