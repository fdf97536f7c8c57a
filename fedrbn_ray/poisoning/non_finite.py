"""An update of NaN, one of which destroys a mean."""

from torch import Tensor, nan

from fedrbn_ray.poisoning.base import Coalition, Poisoning


class NonFinite(Poisoning):
    def updates(self, coalition: Coalition) -> Tensor:
        return coalition.updates * nan
