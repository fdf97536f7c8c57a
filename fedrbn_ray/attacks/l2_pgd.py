"""L2 projected gradient descent on the cross-entropy."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedrbn_ray.attacks.objectives import Function, input_gradient


def _lengths(x: Tensor) -> Tensor:
    lengths: Tensor = torch.linalg.vector_norm(x, dim=(1, 2, 3), keepdim=True)
    return lengths.where(lengths > 0, 1)


def _directions(x: Tensor) -> Tensor:
    # The squares of a tiny gradient would round to 0.
    x = x.nan_to_num()
    largest = x.abs().amax(dim=(1, 2, 3), keepdim=True)
    x = x / largest.where(largest > 0, 1)
    return x / _lengths(x)


@dataclass(frozen=True)
class L2PGD:
    epsilon: float
    steps: int
    random_start: torch.Generator | None
    step_size: float

    def __call__(self, f: Function, x: Tensor, y: Tensor) -> Tensor:
        attacked = x
        if self.random_start is not None:  # Uniform in the ball.
            noise = torch.empty_like(x).normal_(generator=self.random_start)
            share = x.new_empty(len(x), 1, 1, 1).uniform_(generator=self.random_start)
            radius = self.epsilon * share ** (1 / x[0].numel())
            attacked = (x + radius * _directions(noise)).clamp(0, 1)
        for _ in range(self.steps):
            shift = attacked - x + self.step_size * _directions(input_gradient(f, attacked, y))
            attacked = (x + shift * (self.epsilon / _lengths(shift)).clamp(max=1)).clamp(0, 1)
        return attacked
