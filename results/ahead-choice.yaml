# Judged on validation images alone, with seed 0.
eval_every: 20
max_val: all
metric: results/worst.py:nearest
grids:
  - {method: fatbn, at_ratio: 1, ema: [0, 0.8]}
  - {method: fatbn-carry, ema: [0, 0.8]}
  - {method: [results/variants.py:Mostly, results/variants.py:Consistent], ema: 0.8}
  - {method: fatbn-free, method.replays: [2, 4], ema: 0.8}
