"""The baselines, each of which changes one thing in federated adversarial training."""

from collections.abc import Callable

import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from fedrbn_ray.methods.base import Method
from fedrbn_ray.methods.losses import mart_loss, trades_loss, trades_objective
from fedrbn_ray.methods.views import Step


class FATAvg(Method):
    """Federated adversarial training in which everything is averaged."""


class FATBN(Method):
    """FATAvg in which every user keeps their own BN."""

    local_bn = True


class FATAvgDBN(Method):
    """FATAvg with dual BN, which is averaged. An ST user returns BN_a as it was received."""

    dual_bn = True


class FATProx(Method):
    """FATAvg with FedProx's proximal term (Li et al. 2020)."""

    reads = ("prox_mu",)

    @torch.no_grad()
    def before_step(self, step: Step) -> None:
        """Adds the gradient of (μ/2)‖θ − θ_global‖²."""
        for name, parameter in step.f.parameters.items():
            if parameter.grad is not None:
                parameter.grad.add_(parameter - step.received[name], alpha=self.settings.prox_mu)


class TRADES(Method):
    """TRADES (Zhang et al. 2019) as the AT users' loss."""

    beta: NonNegativeFloat = 6
    local_bn: bool = False

    def at_loss(self, step: Step) -> Tensor:
        return trades_loss(step, self.attack, self.beta)

    def attack_objective(self, step: Step) -> Callable[[Tensor], Tensor]:
        return trades_objective(step)


class MART(Method):
    """MART (Wang et al. 2020) as the AT users' loss."""

    beta: NonNegativeFloat = 6
    local_bn: bool = False

    def at_loss(self, step: Step) -> Tensor:
        return mart_loss(step, self.attack, self.beta)
