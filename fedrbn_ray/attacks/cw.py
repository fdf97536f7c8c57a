"""PGD on Carlini and Wagner's margin, which is what papers on adversarial training call CW."""

from dataclasses import dataclass

from torch import Tensor

from fedrbn_ray.attacks.objectives import Function, margins
from fedrbn_ray.attacks.pgd import PGD

_CONFIDENCE = 50


@dataclass(frozen=True)
class CW(PGD):
    def __call__(
        self, f: Function, x: Tensor, y: Tensor, objective: Function | None = None
    ) -> Tensor:
        def loss(logits: Tensor) -> Tensor:
            return -(margins(logits, y) + _CONFIDENCE).clamp(min=0).sum()

        return super().__call__(f, x, y, objective or loss)
