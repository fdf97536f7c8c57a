# A tenth of the digits preset's users, each with its 111 training images. One seed.
users_per_domain: 1
pool_images: 223
max_test: 500
rounds: 300
eval_every: 25
at_ratio: 1
grids:
  - {method: fatbn, at_domains: all}
  - {method: [fedrbn, fatbn-carry, fatbn], at_domains: MNIST}
