"""CalFAT (Chen et al. 2022): under label skew, logits are shifted by the user's class prior."""

from collections.abc import Callable

import torch
from pydantic import PositiveFloat
from torch import Tensor
from torch.nn.functional import cross_entropy

from fedrbn_ray.methods.base import Method
from fedrbn_ray.methods.divergence import kl
from fedrbn_ray.methods.views import Step


class CalFAT(Method):
    delta: PositiveFloat = 1e-7  # Keeps the prior of a class that the user lacks above 0.
    local_bn: bool = False

    def at_loss(self, step: Step) -> Tensor:
        adv = cross_entropy(step.f(self.attack(step), "adv") + self._log_prior(step), step.y)
        step.log(adv=adv)
        return adv

    def st_loss(self, step: Step) -> Tensor:
        clean = cross_entropy(step.f(step.x, "clean") + self._log_prior(step), step.y)
        step.log(clean=clean)
        return clean

    def attack_objective(self, step: Step) -> Callable[[Tensor], Tensor]:
        log_prior = self._log_prior(step)
        with torch.no_grad():
            clean = step.f(step.x, "adv", "eval") + log_prior
        return lambda logits: kl(clean, logits + log_prior).sum()

    def _log_prior(self, step: Step) -> Tensor:
        return (step.class_counts.to(step.x.dtype) / step.user.images + self.delta).log()
