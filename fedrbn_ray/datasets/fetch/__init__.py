"""Fetching data sets from their public homes."""
