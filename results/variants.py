"""Tries at letting `fatbn-carry` gain from the AT users. Each costs an ST user 3F."""

import torch
from torch.nn.functional import cross_entropy

from fedrbn_ray.methods.fatbn_carry import FATBNCarry


class Weighted(FATBNCarry):
    """AT users count more in the mean."""

    weight: float = 3

    def aggregation_weights(self, users):
        return [user.images * (self.weight if user.at else 1) for user in users]


class SharedBN(FATBNCarry):
    """BN is averaged too, the AT users' included."""

    local_bn = False


class OwnDualBN(FATBNCarry):
    """The perturbed half has statistics of its own. A control for the next."""

    dual_bn = True

    def _loss(self, step, shown, half):
        if len(shown) < 4:  # BatchNorm needs two images in each half.
            return cross_entropy(step.f(shown), step.y)
        perturbed = step.f(shown[:half], "adv", self._mode(step))
        return cross_entropy(torch.cat([perturbed, step.f(shown[half:])]), step.y)

    def _mode(self, step):
        return "train"


class Transferred(OwnDualBN):
    """The perturbed half meets the AT users' statistics, frozen, as in FedRBN's calibration."""

    propagates = True
    reads = ("warmup_rounds", "clip_norm")

    def _mode(self, step):
        return "frozen" if step.calibrate else "train"

    def before_step(self, step):
        if step.calibrate and not step.user.at:
            step.f.clip_gradient(self.settings.clip_norm)
