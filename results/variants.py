"""Tries at improving `fatbn-carry`. Each costs an ST user 3F."""

import torch
from torch.nn.functional import cross_entropy, one_hot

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


class Mostly(FATBNCarry):
    """Three quarters of a batch come perturbed, in place of half."""

    def _half(self, step):
        return (3 * len(step.y) + 3) // 4


class Consistent(FATBNCarry):
    """An image's target is partly the mean of its predictions in earlier rounds."""

    def _loss(self, step, shown, half):
        logits = step.f(shown)
        labels = one_hot(step.y, logits.shape[1]).to(logits.dtype)
        if "earlier" not in step.kept:
            step.kept["earlier"] = logits.new_zeros(step.user.images, logits.shape[1])
        earlier = step.kept["earlier"][step.indices]
        step.kept["earlier"][step.indices] = earlier.lerp(logits.detach().softmax(1), 0.3)
        return cross_entropy(logits, labels * (1 - 0.3 * earlier.sum(1, True)) + 0.3 * earlier)
