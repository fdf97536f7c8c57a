"""Fetching the paper's data from its public homes."""
