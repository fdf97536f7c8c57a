# Half of the digits preset's users, each with half of its 111 training images. One seed.
users_per_domain: 5
pool_images: 560
max_val: 125
max_test: 500
rounds: 300
eval_every: 25
grids:
  - {method: fatbn, at_ratio: 1}
  - {method: [fedrbn, fatbn], at_ratio: 0.2}
