"""The balls that an attack stays in, around a batch of images in [0, 1]."""

import torch
from torch import Tensor


class LinfBall:
    def __init__(self, x: Tensor, epsilon: float) -> None:
        self._x, self._epsilon = x, epsilon
        # One clamp to these projects onto the ball and then onto [0, 1].
        self._low, self._high = (x - epsilon).clamp(0, 1), (x + epsilon).clamp(0, 1)

    def draw(self, generator: torch.Generator) -> Tensor:
        noise = torch.empty_like(self._x).uniform_(-1, 1, generator=generator)
        return self.project(self._x + self._epsilon * noise)

    def step(self, attacked: Tensor, gradient: Tensor, size: float) -> Tensor:
        return attacked.detach().add(gradient.sign(), alpha=size).clamp_(self._low, self._high)

    def project(self, images: Tensor) -> Tensor:
        return images.clamp(self._low, self._high)


class L2Ball:
    def __init__(self, x: Tensor, epsilon: float) -> None:
        self._x, self._epsilon = x, epsilon

    def draw(self, generator: torch.Generator) -> Tensor:
        x = self._x
        noise = torch.empty_like(x).normal_(generator=generator)
        share = x.new_empty(len(x), 1, 1, 1).uniform_(generator=generator)
        return (x + self._epsilon * share ** (1 / x[0].numel()) * _directions(noise)).clamp(0, 1)

    def step(self, attacked: Tensor, gradient: Tensor, size: float) -> Tensor:
        return self.project(attacked.detach() + size * _directions(gradient))

    def project(self, images: Tensor) -> Tensor:
        shift = images - self._x
        return (self._x + shift * (self._epsilon / _lengths(shift)).clamp(max=1)).clamp(0, 1)


Ball = LinfBall | L2Ball
BALLS: dict[str, type[Ball]] = {"linf": LinfBall, "l2": L2Ball}


def _lengths(x: Tensor) -> Tensor:
    lengths: Tensor = torch.linalg.vector_norm(x, dim=(1, 2, 3), keepdim=True)
    return lengths.where(lengths > 0, 1)


def _directions(x: Tensor) -> Tensor:
    # The squares of a tiny gradient would round to 0.
    x = x.nan_to_num()
    largest = x.abs().amax(dim=(1, 2, 3), keepdim=True)
    x = x / largest.where(largest > 0, 1)
    return x / _lengths(x)
