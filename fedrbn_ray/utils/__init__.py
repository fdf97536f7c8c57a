"""Errors, keyed randomness, files and the user's own code: what every layer needs."""
