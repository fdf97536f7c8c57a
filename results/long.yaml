# Five times as many rounds, on the first seed of carry.yaml.
seed: 10
rounds: 200
eval_every: 10
grids:
  - {method: fatbn, at_ratio: 1}
  - {method: fatbn-carry}
