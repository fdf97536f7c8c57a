# With --preset cifar10. The three methods for all-AT users have the adversarial loss, as in their papers.
model: small
batch_size: 32
rounds: 60
warmup_rounds: 4
eval_every: 10
grids:
  - {method: [fatavg, sfat], at_ratio: 1, at_loss: adversarial}
  - {method: calfat, at_ratio: 1}
  - {method: [fatbn, fedrbn]}
