# Tries at breaking kept perturbations, on the first seed of carry.yaml.
seed: 10
rounds: 40
method: fatbn-carry
grids:
  - {epsilon: 16/255}
  - {epsilon: 16/255, method: fatbn, at_ratio: 1}
  # A user trains every fifth round on average, and so 40 times.
  - {users_per_round: 4, rounds: 200, eval_every: 25}
  - {users_per_round: 4, rounds: 200, eval_every: 25, method: fatbn, at_ratio: 1}
  - {model: "results/deeper.py:deeper", rounds: 20}
  - {model: "results/deeper.py:deeper", rounds: 20, method: fatbn, at_ratio: 1}
