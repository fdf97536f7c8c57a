"""All that lasts from round to round."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedrbn_ray.datasets.users import User
from fedrbn_ray.models.arrays import Arrays


@dataclass(frozen=True)
class State:
    """Never changed in place, so an old one can be kept."""

    round: int
    shared: Arrays
    local: dict[int, Arrays]
    kept: dict[int, Arrays] = field(default_factory=dict)  # By the method, for each user.
    trained: frozenset[int] = frozenset()
    losses: dict[int, dict[str, float]] = field(default_factory=dict)  # Of each user's last round.
    server_kept: Arrays = field(default_factory=dict)
    alpha: NDArray[Any] | None = None  # The weights of this round's propagation.
    work: Counter[str] = field(default_factory=Counter)  # After the warm-up: see `cost.py`.
    moments: Arrays = field(default_factory=dict)  # Of the server's optimiser.
    average: "State | None" = None  # Of `shared` and `local`, under `--ema`.

    def model(self) -> "State":
        """Enough to test it. What users keep, as FedRob's matrices, may outweigh the rest."""
        tested = self.average or self
        weights: dict[str, Any] = {"shared": tested.shared, "local": tested.local}
        return replace(self, **weights, kept={}, moments={}, average=None)

    @property
    def destroyed(self) -> bool:
        """Returns whether training diverged under poisoning, which leaves nothing but NaN."""
        model = self.shared | next(iter(self.local.values()))
        return all(np.isnan(array).all() for array in model.values() if _is_real(array))

    def as_destroyed(self) -> "State":
        shared, local = (
            {name: np.full_like(a, np.nan) if _is_real(a) else a for name, a in arrays.items()}
            for arrays in (self.shared, self.local[0])
        )
        users = frozenset(self.local)
        return State(
            self.round + 1, shared, dict.fromkeys(self.local, local), trained=users, work=self.work
        )

    def sources(self, users: Sequence[User]) -> list[int]:
        """The AT users whose BN_a has seen an attack."""
        return [user.id for user in users if user.at and user.id in self.trained]


def _is_real(array: NDArray[Any]) -> bool:
    return array.dtype.kind == "f"
