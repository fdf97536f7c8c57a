"""FATAvg: federated adversarial training in which everything is averaged."""

from fedrbn_ray.methods.base import Method


class FATAvg(Method):
    pass
