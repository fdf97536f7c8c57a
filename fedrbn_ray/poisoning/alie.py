"""A little is enough (Baruch et al. 2019): a shift that hides in the honest updates' spread."""

import torch
from torch import Tensor

from fedrbn_ray.poisoning.base import Coalition, Poisoning


class ALIE(Poisoning):
    scale = 1.5  # z, in standard deviations.

    def updates(self, coalition: Coalition) -> Tensor:
        if len(coalition.honest_users) < 2:  # There is no spread to hide in.
            return coalition.updates
        spread, mean = torch.std_mean(coalition.honest_updates, dim=0)
        return mean + self.scale * spread
