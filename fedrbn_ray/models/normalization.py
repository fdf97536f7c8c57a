"""The mean and deviation of each channel. Plain data, which needs no torch."""

from typing import Any, NamedTuple

import numpy as np


class Normalization(NamedTuple):
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def of(cls, mean: Any, std: Any) -> "Normalization":
        """One number stands for every channel, so that equal ones compare equal."""
        plain = (each.tolist() if hasattr(each, "tolist") else each for each in (mean, std))
        rows = (np.ravel(each).astype(float).tolist() for each in plain)
        return cls(*(tuple(row[:1] if len(set(row)) == 1 else row) for row in rows))

    @property
    def name(self) -> str:
        """For the column `normalize`."""
        return next((name for name, known in NORMALIZATIONS.items() if known == self), "model")


NORMALIZATIONS = {
    "none": Normalization.of(0, 1),
    "half": Normalization.of(0.5, 0.5),
    "imagenet": Normalization.of((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
}
