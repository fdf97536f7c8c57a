# With --preset cifar10. Judged on validation images alone, with seed 0.
model: small
batch_size: 32
rounds: 60
eval_every: 30
val_ratio: 0.1
metric: results/worst.py:nearest
grids:
  - {method: calfat, at_ratio: 1}
  - {method: calfat-carry, method.scale: [1, 10], method.absent: 1}
  - {method: calfat-carry, method.scale: 1, method.absent: 0}
  - {method: fatbn-carry-view}
