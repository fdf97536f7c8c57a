"""Sign flipping: each malicious user sends the opposite of their own update."""

from torch import Tensor

from fedrbn_ray.poisoning.base import Coalition, Poisoning


class SignFlip(Poisoning):
    def updates(self, coalition: Coalition) -> Tensor:
        return -self.scale * coalition.updates
