"""Projected gradient descent (Madry et al. 2018), on the cross-entropy or on a margin."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedrbn_ray.attacks.norms import BALLS
from fedrbn_ray.attacks.objectives import Function, input_gradient, margins
from fedrbn_ray.config.attack import REACH


@dataclass(frozen=True)
class PGD:
    epsilon: float
    steps: int
    random_start: torch.Generator | None
    step_size: float | None = None  # The norm's usual one, unless given.
    norm: str = "linf"

    def __call__(
        self, f: Function, x: Tensor, y: Tensor, objective: Function | None = None
    ) -> Tensor:
        usual = REACH[self.norm] * self.epsilon / self.steps
        size = usual if self.step_size is None else self.step_size
        ball = BALLS[self.norm](x, self.epsilon)
        attacked = x if self.random_start is None else ball.draw(self.random_start)
        for _ in range(self.steps):
            attacked = ball.step(attacked, input_gradient(f, attacked, y, objective), size)
        return attacked


_CONFIDENCE = 50


@dataclass(frozen=True)
class CW(PGD):
    """Papers on adversarial training call PGD on Carlini and Wagner's margin CW."""

    def __call__(
        self, f: Function, x: Tensor, y: Tensor, objective: Function | None = None
    ) -> Tensor:
        def loss(logits: Tensor) -> Tensor:
            return -(margins(logits, y) + _CONFIDENCE).clamp(min=0).sum()

        return super().__call__(f, x, y, objective or loss)
