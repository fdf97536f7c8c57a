# Judged on validation data alone, with seed 0.
grids:
  - method: [fatbn-carry, "docs/results/same_view.py:SameView"]
  - {method: fatbn, at_ratio: 1}
