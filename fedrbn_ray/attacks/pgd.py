"""L∞ projected gradient descent (Madry et al. 2018)."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from fedrbn_ray.config.attack import REACH

Function = Callable[[Tensor], Tensor]


def input_gradient(f: Function, x: Tensor, y: Tensor, objective: Function | None = None) -> Tensor:
    """Of an objective of the logits, which is the cross-entropy unless given."""
    objective = objective or partial(cross_entropy, target=y, reduction="sum")
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(objective(f(x)), x)
    return gradient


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
        # One clamp to these is the projection onto the ε-ball and then onto [0, 1].
        low, high = (x - self.epsilon).clamp(0, 1), (x + self.epsilon).clamp(0, 1)
        attacked = x
        if self.random_start is not None:
            noise = torch.empty_like(x).uniform_(-1, 1, generator=self.random_start)
            attacked = (x + self.epsilon * noise).clamp(low, high)
        for _ in range(self.steps):
            gradient = input_gradient(f, attacked, y, objective)
            attacked = attacked.detach().add(gradient.sign(), alpha=step_size).clamp_(low, high)
        return attacked
