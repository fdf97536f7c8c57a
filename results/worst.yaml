# Three models for each data set, to set worst RA beside AutoAttack.
rounds: 30
eval_every: 10
seed: 1000
grids:
  - {method: fedrbn}
  - {method: [fatbn, calfat], at_ratio: 1}
