"""Projected gradient descent (Madry et al. 2018), on the cross-entropy or on a margin."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedrbn_ray.attacks.norms import BALLS
from fedrbn_ray.attacks.objectives import CrossEntropy, input_gradient, margins
from fedrbn_ray.attacks.slices import Function
from fedrbn_ray.config.attack import REACH

_STEPS_BETWEEN_LOOKS = 10
_CONFIDENCE = 50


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
        return self._ascend(f, x, y, self._start(x), self.steps, objective)

    def until_fooled(self, f: Function, x: Tensor, y: Tensor) -> Tensor:
        """Is the same attack, but leaves an image alone once it is seen to fool `f`."""
        attacked, left = self._start(x).clone(), torch.arange(len(x), device=x.device)
        for done in range(0, self.steps, _STEPS_BETWEEN_LOOKS):
            if not len(left := left[f(attacked[left]).argmax(1) == y[left]]):
                break
            steps = min(_STEPS_BETWEEN_LOOKS, self.steps - done)
            attacked[left] = self._ascend(f, x[left], y[left], attacked[left], steps)
        return attacked

    def _start(self, x: Tensor) -> Tensor:
        ball = BALLS[self.norm]
        return ball(x, self.epsilon).draw(self.random_start) if self.random_start else x

    def _ascend(
        self,
        f: Function,
        x: Tensor,
        y: Tensor,
        attacked: Tensor,
        steps: int,
        objective: Function | None = None,
    ) -> Tensor:
        usual = REACH[self.norm] * self.epsilon / self.steps
        size = usual if self.step_size is None else self.step_size
        ball, objective = BALLS[self.norm](x, self.epsilon), objective or self._objective(y)
        for _ in range(steps):
            attacked = ball.step(attacked, input_gradient(f, attacked, y, objective), size)
        return attacked

    def _objective(self, y: Tensor) -> Function:
        return CrossEntropy(y)


class CW(PGD):
    """Papers on adversarial training call PGD on Carlini and Wagner's margin CW."""

    def _objective(self, y: Tensor) -> Function:
        return lambda logits: -(margins(logits, y) + _CONFIDENCE).clamp(min=0).sum()
