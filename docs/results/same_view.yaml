# Judged on validation data alone, with seed 0.
grids:
  - {method: [fatbn, fatbn-carry, fatbn-carry-view], augment: [crop-flip, flip-rotate]}
  - {method: fatbn, at_ratio: 1, augment: [crop-flip, flip-rotate]}
