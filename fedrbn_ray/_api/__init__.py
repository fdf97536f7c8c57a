"""What stands behind `fedrbn_ray.api`."""
