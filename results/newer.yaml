# The newer baselines, as published (everything averaged) and with FATBN's local BN.
method: [trades, mart, sfat]
method.local_bn: [false, true]
