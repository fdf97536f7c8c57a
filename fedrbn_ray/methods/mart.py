"""MART (Wang et al. 2020) as the AT users' loss."""

from pydantic import NonNegativeFloat
from torch import Tensor

from fedrbn_ray.methods.base import Method
from fedrbn_ray.methods.losses import mart_loss
from fedrbn_ray.methods.views import Step


class MART(Method):
    beta: NonNegativeFloat = 6
    local_bn: bool = False

    def at_loss(self, step: Step) -> Tensor:
        return mart_loss(step, self.attack, self.beta)
