"""The baselines: federated adversarial training, which differ only in who owns BN."""

from fedrbn_ray._methods.base import Method


class FATAvg(Method):
    """Everything is averaged."""


class FATBN(Method):
    """Every user keeps their own BN."""

    local_bn = True


class FATAvgDBN(Method):
    """Dual BN, averaged. An ST user returns BN_a as it was received."""

    dual_bn = True
