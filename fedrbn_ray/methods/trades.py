"""TRADES (Zhang et al. 2019) as the AT users' loss."""

from collections.abc import Callable

from pydantic import NonNegativeFloat
from torch import Tensor

from fedrbn_ray.methods.base import Method
from fedrbn_ray.methods.losses import trades_loss, trades_objective
from fedrbn_ray.methods.views import Step


class TRADES(Method):
    beta: NonNegativeFloat = 6
    local_bn: bool = False

    def at_loss(self, step: Step) -> Tensor:
        return trades_loss(step, self.attack, self.beta)

    def attack_objective(self, step: Step) -> Callable[[Tensor], Tensor]:
        return trades_objective(step)
