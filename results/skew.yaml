# With --preset cifar10, on seeds that chose nothing. CalFAT runs as in its authors' code.
model: small
batch_size: 32
rounds: 60
eval_every: 10
seed: [20, 21, 22]
grids:
  - {method: calfat-carry}
  - {method: calfat, at_ratio: 1}
