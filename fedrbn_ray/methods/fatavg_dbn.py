"""FATAvg+DBN: dual BN, averaged. An ST user returns BN_a as it was received."""

from fedrbn_ray.methods.base import Method


class FATAvgDBN(Method):
    dual_bn = True
