"""Evasion attacks, one to a file."""
