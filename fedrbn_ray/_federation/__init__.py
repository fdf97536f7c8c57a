"""The federated algorithm, which knows nothing of Ray. Start at `server.py`."""
