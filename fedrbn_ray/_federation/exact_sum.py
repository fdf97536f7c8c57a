"""The weighted mean over users, in fixed point.

Integer addition is associative, so the result has the same bits in whatever order, and in
whatever groups, the users were summed.
"""

import math
from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch import Tensor

from fedrbn_ray._errors import DivergedError
from fedrbn_ray._models.network import Arrays

# Of an int64, 20 bits let a tensor grow a millionfold in a round, 42 hold the fraction (float32
# has 24), and one absorbs the rounding of the terms.
_GROWTH_BITS = 20
_FRACTION_BITS = 42


def _magnitude(array: np.ndarray) -> float:
    """A power of two that bounds the tensor as it was broadcast, which every actor agrees on."""
    largest = max(1.0, float(array.max(initial=0)), -float(array.min(initial=0)))
    return math.ldexp(1, math.frexp(largest)[1])


class PartialSum:
    """One actor's Σ weight·tensor, for weights that add up to 1 over all actors."""

    def __init__(self, broadcast: Arrays, device: torch.device | str = "cpu") -> None:
        self._magnitudes = {name: _magnitude(array) for name, array in broadcast.items()}
        self._sums = {
            name: torch.zeros(array.shape, dtype=torch.int64, device=device)
            for name, array in broadcast.items()
        }

    @torch.no_grad()
    def add(self, tensors: Mapping[str, Tensor], weight: float) -> None:
        for name, magnitude in self._magnitudes.items():
            tensor = tensors[name]
            if not (tensor.abs() < magnitude * 2.0**_GROWTH_BITS).all():
                raise DivergedError(f"{name} is not finite, or grew a millionfold in one round")
            term = tensor.double() * (weight * 2.0**_FRACTION_BITS / magnitude)
            self._sums[name] += term.round_().long()

    def arrays(self) -> Arrays:
        return {name: total.cpu().numpy() for name, total in self._sums.items()}


def weighted_mean(broadcast: Arrays, partial_sums: Iterable[Arrays]) -> Arrays:
    totals = {name: np.zeros(array.shape, np.int64) for name, array in broadcast.items()}
    for partial_sum in partial_sums:
        for name, total in totals.items():
            total += partial_sum[name]
    return {
        name: np.asarray(totals[name] * (_magnitude(array) / 2.0**_FRACTION_BITS), array.dtype)
        for name, array in broadcast.items()
    }
