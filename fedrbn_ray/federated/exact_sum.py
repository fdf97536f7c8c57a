"""The weighted mean over users, in fixed point.

Integer addition is associative, so the result has the same bits in whatever order, and in
whatever groups, the users were summed.
"""

import math
from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch import Tensor

from fedrbn_ray.models.arrays import Arrays
from fedrbn_ray.models.transfers import copy_all
from fedrbn_ray.utils.errors import DivergedError

# Of an int64, 20 bits let a tensor grow a millionfold in a round, 42 hold the fraction (float32
# has 24), and one absorbs the rounding of the terms.
_GROWTH_BITS = 20
_FRACTION_BITS = 42
_MORE_BITS = 32  # For float64, in a second int64. A network can magnify an error a millionfold.
# Adding this rounds a float64 below 2⁵⁰ to an integer, which then stands in its lowest bits.
_ROUNDER = torch.tensor(1.5 * 2**52, dtype=torch.float64, device="cpu")
_ROUNDER_BITS = int(_ROUNDER.view(torch.int64))
_CACHED = 2**17  # Elements whose temporaries stay in a CPU's cache.


def _magnitude(array: np.ndarray) -> float:
    """A power of two that bounds the tensor as it was broadcast, which every actor agrees on."""
    largest = max(1.0, float(array.max(initial=0)), -float(array.min(initial=0)))
    return math.ldexp(1, math.frexp(largest)[1])


def _check_growth(name: str, largest: float, magnitude: float) -> None:
    if not largest < magnitude * 2.0**_GROWTH_BITS:
        raise DivergedError(f"{name} is not finite, or grew a millionfold in one round")


def can_sum(broadcast: Arrays, model: Arrays) -> bool:
    """Returns whether every value is as it was sent, or finite and has not grown a millionfold."""
    return all(
        (
            (abs(array) < _magnitude(broadcast[name]) * 2.0**_GROWTH_BITS)
            | (array == broadcast[name])
        ).all()
        for name, array in model.items()
        if array.dtype.kind == "f"
    )


class PartialSum:
    """One actor's Σ weight·tensor, for weights that add up to 1 over all actors, on a CPU.

    Every term is an integer plus the rounder's bits. Those wrap around, and come off at the end.
    """

    def __init__(self, broadcast: Arrays) -> None:
        self._magnitudes = {name: _magnitude(array) for name, array in broadcast.items()}
        self._sums = {
            name: torch.zeros(array.shape, dtype=torch.int64) for name, array in broadcast.items()
        }
        self._rests = {
            name: torch.zeros_like(self._sums[name])
            for name, array in broadcast.items()
            if array.dtype == np.float64
        }
        self._terms = 0
        self._scratch = torch.empty(_CACHED, dtype=torch.float64)

    def add(self, tensors: Mapping[str, Tensor], weight: float) -> None:
        for name, magnitude in self._magnitudes.items():
            tensor, total = tensors[name].reshape(-1), self._sums[name].view(-1)
            scale = weight * 2.0**_FRACTION_BITS / magnitude
            for start in range(0, len(tensor), _CACHED):
                part, into = tensor[start : start + _CACHED], total[start : start + _CACHED]
                largest = max(abs(float(end)) for end in part.aminmax())
                _check_growth(name, largest, magnitude)
                if name in self._rests:
                    whole = (term := part * scale).round()
                    into += whole.long() + _ROUNDER_BITS
                    rest = self._rests[name].view(-1)[start : start + _CACHED]
                    rest += term.sub_(whole).mul_(2.0**_MORE_BITS).round_().long()
                elif largest * scale < 2.0**50:
                    self._add_cached(part, scale, into.numpy())
                else:
                    into += (part.double() * scale).round_().long() + _ROUNDER_BITS
        self._terms += 1

    def _add_cached(self, part: Tensor, scale: float, into: np.ndarray) -> None:
        """Most CPUs convert to int64 one number at a time, which takes longer than all this."""
        term = self._scratch[: len(part)].copy_(part)
        torch.add(_ROUNDER, term, alpha=scale, out=term)
        into += term.numpy().view(np.int64)  # Thrice as fast as PyTorch's.

    def arrays(self) -> Arrays:
        excess, self._terms = (self._terms * _ROUNDER_BITS + 2**63) % 2**64 - 2**63, 0
        sums = {name: total.sub_(excess) for name, total in self._sums.items()}
        sums |= {name: torch.stack([sums[name], rest]) for name, rest in self._rests.items()}
        return {name: total.numpy() for name, total in sums.items()}


class DeviceSum:
    """The same on a GPU: all tensors in one, and no wait for a check until the sum is read."""

    def __init__(self, broadcast: Arrays, device: torch.device) -> None:
        self._broadcast, self._sizes = broadcast, [array.size for array in broadcast.values()]
        self._magnitudes = {name: _magnitude(a) for name, a in broadcast.items() if a.size}
        self._term = torch.empty(sum(self._sizes), dtype=torch.float64, device=device)
        parts = dict(zip(broadcast, self._term.split(self._sizes), strict=True))
        self._parts = [parts[name].view(broadcast[name].shape) for name in self._magnitudes]
        rows = 2 if any(array.dtype == np.float64 for array in broadcast.values()) else 1
        self._sums = self._term.new_zeros((rows, len(self._term)), dtype=torch.int64)
        self._largest = self._term.new_zeros(len(self._parts))

    def add(self, tensors: Mapping[str, Tensor], weight: float) -> None:
        copy_all(self._parts, [tensors[name] for name in self._magnitudes])
        self._largest = self._largest.maximum(
            torch.stack(torch._foreach_norm(self._parts, math.inf))
        )
        scales = [weight * 2.0**_FRACTION_BITS / each for each in self._magnitudes.values()]
        torch._foreach_mul_(self._parts, scales)
        whole = self._term.round() if len(self._sums) > 1 else self._term.round_()
        self._sums[0].add_(whole.long())
        if len(self._sums) > 1:
            self._sums[1].add_(self._term.sub_(whole).mul_(2.0**_MORE_BITS).round_().long())

    def arrays(self) -> Arrays:
        checked = zip(self._magnitudes.items(), self._largest.tolist(), strict=True)
        for (name, magnitude), largest in checked:
            _check_growth(name, largest, magnitude)
        sums = zip(self._broadcast.items(), self._sums.cpu().split(self._sizes, 1), strict=True)
        return {
            name: rows.numpy().reshape(2, *array.shape)
            if array.dtype == np.float64
            else rows[0].numpy().reshape(array.shape)
            for (name, array), rows in sums
        }


def partial_sum(broadcast: Arrays, device: torch.device) -> PartialSum | DeviceSum:
    if device.type == "cpu" or not any(array.size for array in broadcast.values()):
        return PartialSum(broadcast)
    return DeviceSum(broadcast, device)


def added(partial_sums: Iterable[Arrays]) -> Arrays:
    total: Arrays = {}
    for name, array in (item for each in partial_sums for item in each.items()):
        if name in total:
            total[name] += array
        else:
            total[name] = array.copy()
    return total


def weighted_mean(broadcast: Arrays, partial_sums: Iterable[Arrays]) -> Arrays:
    partial_sums, means = list(partial_sums), {}
    for name, array in broadcast.items():
        unit = _magnitude(array) / 2.0**_FRACTION_BITS
        terms = [each[name].reshape(-1) for each in partial_sums if name in each]
        if array.dtype == np.float64:
            whole, part = sum(terms[1:], terms[0]).reshape(2, -1)
            means[name] = ((whole + part / 2.0**_MORE_BITS) * unit).reshape(array.shape)
            continue
        mean = np.empty(array.size, array.dtype)
        for start in range(0, array.size, _CACHED):
            first, *rest = (term[start : start + _CACHED] for term in terms)
            mean[start : start + _CACHED] = sum(rest, first) * unit
        means[name] = mean.reshape(array.shape)
    return means
