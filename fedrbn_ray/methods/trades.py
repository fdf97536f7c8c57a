"""TRADES (Zhang et al. 2019) as the AT users' loss."""

from collections.abc import Callable

import torch
from pydantic import NonNegativeFloat
from torch import Tensor
from torch.nn.functional import cross_entropy

from fedrbn_ray.methods.base import Method
from fedrbn_ray.methods.divergence import kl
from fedrbn_ray.methods.views import Step


class TRADES(Method):
    beta: NonNegativeFloat = 6
    local_bn: bool = False

    def at_loss(self, step: Step) -> Tensor:
        """CE(clean) + β·KL(p_clean ‖ p_adv)"""
        attacked = self.attack(step)
        logits = step.f(step.x, "clean")
        clean = cross_entropy(logits, step.y)
        divergence = kl(logits, step.f(attacked, "adv")).mean()
        step.log(clean=clean, kl=divergence)
        return clean + self.beta * divergence

    def attack_objective(self, step: Step) -> Callable[[Tensor], Tensor]:
        with torch.no_grad():
            clean = step.f(step.x, "adv", "eval")
        return lambda logits: kl(clean, logits).sum()
