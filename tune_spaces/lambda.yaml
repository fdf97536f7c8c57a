# How much should an ST user calibrate on the transferred statistics?
# Every list is an axis, and every entry of `grids` is a grid of its own.
grids:
  # 0 is propagation alone; 1 trains on the calibration loss alone.
  - method: fedrbn
    lambda: [0, 0.25, 0.5, 0.75, 1]
  # The baseline: local BN, and nothing passed on.
  - method: fatbn
