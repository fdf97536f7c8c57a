"""The L∞ Square attack (Andriushchenko et al. 2020), which reads logits and no gradients.

It is here, and not AutoAttack's, so that the check for masked gradients needs no extra.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fedrbn_ray.attacks.objectives import margins
from fedrbn_ray.attacks.slices import Function

# A square covers this share of the image at first, and the last share at the end.
_FIRST_SHARE, _LAST_SHARE = 0.3, 0.005


@dataclass(frozen=True)
class Square:
    epsilon: float
    queries: int
    generator: torch.Generator

    @torch.no_grad()
    def __call__(self, f: Function, x: Tensor, y: Tensor) -> Tensor:
        count, channels, height, width = x.shape
        best = (x + self._shifts(x, count, channels, 1, width)).clamp(0, 1)  # Vertical stripes.
        leads = margins(f(best), y)
        for query in range(1, self.queries):
            if not len(left := (leads >= 0).nonzero()[:, 0]):
                break
            share = _FIRST_SHARE * (_LAST_SHARE / _FIRST_SHARE) ** (query / self.queries)
            side = max(1, round(math.sqrt(share) * min(height, width)))
            top, start = (self._below(size - side + 1) for size in (height, width))
            square = (..., slice(top, top + side), slice(start, start + side))
            tried = best[left]
            shifts = self._shifts(x, len(left), channels, 1, 1)
            tried[square] = (x[square][left] + shifts).clamp(0, 1)
            now = margins(f(tried), y[left])
            better = now < leads[left]
            best[left[better]], leads[left[better]] = tried[better], now[better]
        return best

    def _below(self, end: int) -> int:
        return int(torch.randint(end, (), generator=self.generator, device=self.generator.device))

    def _shifts(self, like: Tensor, *shape: int) -> Tensor:
        return (2 * like.new_empty(shape).bernoulli_(generator=self.generator) - 1) * self.epsilon
