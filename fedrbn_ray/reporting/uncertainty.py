"""A paired difference, with an interval that counts both seeds and test images.

All seeds are tested on the same images, so the spread over seeds misses an image's lasting liking
for one of the two sides. That part of the variance is the covariance between different seeds of
the images' contributions. The two parts are joined as in Banerjee's interval, each with its own
t quantile, which errs on the wide side where Satterthwaite's would be too narrow for few seeds.
"""

import math
from collections.abc import Sequence
from statistics import fmean, variance
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedrbn_ray.utils.grouping import grouped

_LEAST_P = 1e-12


class UserImages(NamedTuple):
    domain: str
    rows: NDArray[np.int64]
    right: NDArray[Any]  # 0 to 1 for each.


class Sample(NamedTuple):
    """One seed's score in percent, and how far each test image pulls it from its domain's mean."""

    score: float
    pulls: dict[int, float] | None = None  # By row of the data set.

    @classmethod
    def of(cls, users: Sequence[UserImages]) -> "Sample":
        rows, pulls = [], []
        for domain in grouped(users, lambda user: user.domain):
            mean = fmean(user.right.mean() for user in domain)
            distinct, place = np.unique(
                np.concatenate([u.rows for u in domain]), return_inverse=True
            )
            each = np.concatenate([(user.right - mean) / len(user.right) for user in domain])
            unbiased = math.sqrt(len(distinct) / max(1, len(distinct) - 1))
            rows.append(distinct)
            pulls.append(np.bincount(place, each) * unbiased * 100 / len(users))
        score = 100 * fmean(user.right.mean() for user in users)
        return cls(score, _summed(rows, pulls))


def weighted(samples: Sequence[Sample], weights: Sequence[float]) -> Sample:
    score = math.fsum(w * sample.score for sample, w in zip(samples, weights, strict=True))
    known = [sample.pulls for sample in samples if sample.pulls is not None]
    if len(known) < len(samples):
        return Sample(score)
    pulls = [w * np.array([*each.values()]) for each, w in zip(known, weights, strict=True)]
    return Sample(score, _summed([np.array([*each]) for each in known], pulls))


def _summed(rows: Sequence[NDArray[Any]], pulls: Sequence[NDArray[Any]]) -> dict[int, float]:
    distinct, place = np.unique(np.concatenate(rows), return_inverse=True)
    sums = np.bincount(place, np.concatenate(pulls))
    return dict(zip(distinct.tolist(), sums.tolist(), strict=True))


class Difference(NamedTuple):
    mean: float
    seeds: int
    # By source of noise: the variance that it gives the mean, and its degrees of freedom.
    noise: dict[str, tuple[float, int]]
    # The same for the images if all seeds were equally good. Few seeds may agree by chance.
    floor: tuple[float, int] = 0, 1

    @property
    def varies(self) -> bool:
        return sum(variance for variance, _ in [*self.noise.values(), self.floor]) > 1e-18

    def margin(self, alpha: float = 0.05) -> float:
        """Returns half of the interval's width."""
        from scipy.special import stdtrit

        *parts, least = (
            stdtrit(df, alpha / 2) ** 2 * v for v, df in [*self.noise.values(), self.floor]
        )
        return math.sqrt(max(sum(parts), least))

    @property
    def p(self) -> float:
        """Returns the level at which the interval ends at 0."""
        from scipy.optimize import brentq

        def excess(log_alpha: float) -> float:
            return self.margin(math.exp(log_alpha)) - abs(self.mean)

        if abs(self.mean) < 1e-9:
            return 1
        if excess(math.log(_LEAST_P)) <= 0:
            return _LEAST_P
        return math.exp(brentq(excess, math.log(_LEAST_P), 0))


def difference(first: Sequence[Sample], second: Sequence[Sample]) -> Difference:
    """Returns the first less the second, seed by seed."""
    pairs = [weighted(pair, (1, -1)) for pair in zip(first, second, strict=True)]
    seeds, noise, floor = len(pairs), {}, (0.0, 1)
    if seeds > 1:
        noise["seeds"] = variance(pair.score for pair in pairs) / seeds, seeds - 1
    if total := weighted(pairs, [1] * seeds).pulls:
        part = own = sum(_squares(pair.pulls or {}) for pair in pairs)
        if seeds > 1:  # What varies from seed to seed is in their spread already.
            part = max(0, _squares(total) - own) / (seeds * (seeds - 1))
        noise["images"] = part, max(1, len(total) - 1)
        floor = _squares(total) / seeds**2, noise["images"][1]
    return Difference(fmean(pair.score for pair in pairs), seeds, noise, floor)


def _squares(pulls: dict[int, float]) -> float:
    return sum(p * p for p in pulls.values())


def holm(p: Sequence[float]) -> list[float]:
    """Adjusts p-values so that each bounds the chance of any false finding among them all."""
    order = np.argsort(p)
    adjusted = np.maximum.accumulate(np.take(p, order) * np.arange(len(p), 0, -1)).clip(max=1)
    return [*map(float, adjusted[np.argsort(order)])]
