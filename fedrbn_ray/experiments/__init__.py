"""Planning, running, resuming and attacking trials: the one path of the commands and the API."""
