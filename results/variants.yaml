# Judged on validation data alone, with seed 0.
grids:
  - {method: fatbn-carry, at_ratio: [0.2, 0]}
  - {method: fatbn-carry, at_loss: [adversarial, trades]}
  - method:
      - results/variants.py:Weighted
      - results/variants.py:SharedBN
      - results/variants.py:OwnDualBN
      - results/variants.py:Transferred
