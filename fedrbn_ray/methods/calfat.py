"""CalFAT (Chen et al. 2022): under label skew, logits are shifted by the user's class prior."""

from collections.abc import Callable

import torch
from pydantic import NonNegativeInt, PositiveFloat
from torch import Tensor
from torch.nn.functional import cross_entropy

from fedrbn_ray.attacks.objectives import Divergence
from fedrbn_ray.methods.base import Method
from fedrbn_ray.methods.views import Step
from fedrbn_ray.models.dual_bn import Statistics


class CalFAT(Method):
    delta: PositiveFloat = 1e-7  # Keeps the prior of a class that the user lacks above 0.
    local_bn: bool = False
    # The authors' code multiplies the logits by 10, and counts one image of an absent class.
    scale: PositiveFloat = 1
    absent: NonNegativeInt = 0

    def at_loss(self, step: Step) -> Tensor:
        adv = cross_entropy(self._calibrated(step, self.attack(step), "adv"), step.y)
        step.log(adv=adv)
        return adv

    def st_loss(self, step: Step) -> Tensor | None:
        clean = cross_entropy(self._calibrated(step, step.x, "clean"), step.y)
        step.log(clean=clean)
        return clean

    def attack_objective(self, step: Step) -> Callable[[Tensor], Tensor]:
        with torch.no_grad():
            return Divergence(step.f(step.x, "adv", "eval"), self._log_prior(step) / self.scale)

    def _calibrated(self, step: Step, x: Tensor, bn: Statistics) -> Tensor:
        return self.scale * step.f(x, bn) + self._log_prior(step)

    def _log_prior(self, step: Step) -> Tensor:
        counts = step.class_counts.where(step.class_counts > 0, self.absent)
        return (counts.to(step.x.dtype) / step.user.images + self.delta).log()
