"""A finished run's models: attacking them again, and exporting them."""
