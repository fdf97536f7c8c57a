# Which defence withstands which malicious users? Small and short, so that it takes minutes.
malicious_ratio: 0.2
image_size: 16
rounds: 14
eval_every: 7
max_train: 800
max_val: 100
max_test: 200
method: [fedrbn, fatavg]
grids:
  # Under `none`, the same users behave, and are left out of the scores all the same.
  - poisoning: [none, backdoor, sign-flip, alie, bn-statistics]
    aggregator: [mean, median, multi-krum]
  # No aggregator sees the statistics that FedRBN passes on.
  - {poisoning: [none, bn-statistics], method: fedrbn, propagation: robust}
