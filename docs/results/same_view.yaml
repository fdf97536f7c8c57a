# Judged on validation data alone, with seed 0.
grids:
  - {method: fatbn-carry-view}
  - {method: fatbn, at_ratio: 1}
