"""L∞ projected gradient descent on the cross-entropy (Madry et al. 2018)."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy


@dataclass(frozen=True)
class PGD:
    epsilon: float
    steps: int
    random_start: torch.Generator | None

    def __call__(self, f: Callable[[Tensor], Tensor], x: Tensor, y: Tensor) -> Tensor:
        step_size = 1.25 * self.epsilon / self.steps
        # One clamp to these is the projection onto the ε-ball and then onto [0, 1].
        low, high = (x - self.epsilon).clamp(0, 1), (x + self.epsilon).clamp(0, 1)
        attacked = x
        if self.random_start is not None:
            noise = torch.empty_like(x).uniform_(-1, 1, generator=self.random_start)
            attacked = (x + self.epsilon * noise).clamp(low, high)
        for _ in range(self.steps):
            with torch.enable_grad():
                attacked = attacked.detach().requires_grad_()
                loss = cross_entropy(f(attacked), y, reduction="sum")
                (gradient,) = torch.autograd.grad(loss, attacked)
            attacked = attacked.detach().add(gradient.sign(), alpha=step_size).clamp_(low, high)
        return attacked
