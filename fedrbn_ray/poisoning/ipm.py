"""Inner product manipulation (Xie et al. 2020): all send the opposite of the honest mean."""

from torch import Tensor

from fedrbn_ray.poisoning.base import Coalition, Poisoning


class IPM(Poisoning):
    scale = 2  # The paper's ε.

    def updates(self, coalition: Coalition) -> Tensor:
        known = coalition.honest_updates if coalition.honest_users else coalition.updates
        return -self.scale * known.mean(dim=0)
