"""L∞ projected gradient descent (Madry et al. 2018)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedrbn_ray.attacks.objectives import Function, input_gradient
from fedrbn_ray.config.attack import REACH


def ball(x: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """Returns the bounds whose one clamp projects onto the ε-ball and then onto [0, 1]."""
    return (x - epsilon).clamp(0, 1), (x + epsilon).clamp(0, 1)


@dataclass(frozen=True)
class PGD:
    epsilon: float
    steps: int
    random_start: torch.Generator | None
    step_size: float | None = None  # The paper's 1.25·ε/steps, unless given.

    def __call__(
        self, f: Function, x: Tensor, y: Tensor, objective: Function | None = None
    ) -> Tensor:
        step_size = REACH * self.epsilon / self.steps if self.step_size is None else self.step_size
        low, high = ball(x, self.epsilon)
        attacked = x
        if self.random_start is not None:
            noise = torch.empty_like(x).uniform_(-1, 1, generator=self.random_start)
            attacked = (x + self.epsilon * noise).clamp(low, high)
        for _ in range(self.steps):
            gradient = input_gradient(f, attacked, y, objective)
            attacked = attacked.detach().add(gradient.sign(), alpha=step_size).clamp_(low, high)
        return attacked
