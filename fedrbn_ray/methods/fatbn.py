"""FATBN: FATAvg in which every user keeps their own BN."""

from fedrbn_ray.methods.base import Method


class FATBN(Method):
    local_bn = True
