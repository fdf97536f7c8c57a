"""The federated algorithm, which knows nothing of Ray or files. Start at `algorithm.py`."""
