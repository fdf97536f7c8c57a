# The method that validation chose on seeds 0 to 2, beside its yardsticks, on other seeds.
seed: [3, 4, 5]
grids:
  - method: [fatbn, fedrbn, fatbn-fgsm]
  - {method: fatbn, at_ratio: 1}
  # What the AT users add to it.
  - {method: fatbn-fgsm, at_ratio: 0}
