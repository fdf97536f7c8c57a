# On seeds that chose nothing. 24 rounds of N-FGSM cost an ST user as much as 40 at 3F.
seed: [30, 31, 32]
grids:
  - {method: [fatbn-carry, fatbn-free], rounds: 40}
  - {method: fatbn-nfgsm, rounds: [24, 40]}
  - {method: fatbn, at_ratio: 1, rounds: 40}
