"""PGD on Carlini and Wagner's margin, which is what papers on adversarial training call CW."""

import math
from dataclasses import dataclass

from torch import Tensor

from fedrbn_ray.attacks.pgd import PGD, Function

_CONFIDENCE = 50


def margin_objective(y: Tensor) -> Function:
    def objective(logits: Tensor) -> Tensor:
        rival = logits.scatter(1, y[:, None], -math.inf).max(1).values
        return -(logits.gather(1, y[:, None])[:, 0] - rival + _CONFIDENCE).clamp(min=0).sum()

    return objective


@dataclass(frozen=True)
class CW(PGD):
    def __call__(
        self, f: Function, x: Tensor, y: Tensor, objective: Function | None = None
    ) -> Tensor:
        return super().__call__(f, x, y, objective or margin_objective(y))
