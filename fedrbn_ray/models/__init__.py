"""Architectures, and what turns any of them into a dual-BN network."""
