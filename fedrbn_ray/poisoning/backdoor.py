"""A patch backdoor (Gu et al. 2017), alone and with model replacement (Bagdasaryan et al. 2020)."""

import torch
from torch import Tensor

from fedrbn_ray.poisoning.base import Coalition, Poisoning


class Backdoor(Poisoning):
    def trigger(self, images: Tensor) -> Tensor:
        """A magenta square in the bottom right corner, which shows on black and on white."""
        side, stamped = max(2, round(images.shape[-1] / 7)), images.clone()
        stamped[:, :, -side:, -side:] = 1
        stamped[:, 1, -side:, -side:] = 0
        return stamped

    def batch(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        half = len(labels) // 2  # The other half keeps the model good at its task.
        targets = torch.full_like(labels[:half], self.settings.backdoor_target)
        stamped = self.trigger(images[:half])
        return torch.cat([stamped, images[half:]]), torch.cat([targets, labels[half:]])


class ModelReplacement(Backdoor):
    def updates(self, coalition: Coalition) -> Tensor:
        """Boosted so that the mean makes the malicious users' whole step."""
        return coalition.updates * (self.scale / (coalition.weight or 1))
