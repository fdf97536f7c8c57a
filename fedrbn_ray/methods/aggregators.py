"""Rules that withstand malicious updates. Each takes the users' updates, their weights, and f: how
many of them may be malicious."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fedrbn_ray.config.schema import Settings
from fedrbn_ray.models.arrays import Arrays, Tensors

_COLUMNS = 2**13  # Of a block, which then stays in a CPU's cache.


@dataclass(frozen=True)
class Changes:
    """A matrix with a row for each user: their model less `before`. It is never held whole."""

    models: Sequence[Arrays]
    before: Arrays

    def _blocks(self, name: str) -> Iterator[Tensor]:
        before, rows = self.before[name].ravel(), [model[name].ravel() for model in self.models]
        for start in range(0, len(before), _COLUMNS):
            block = np.array([row[start : start + _COLUMNS] for row in rows], np.float64)
            yield torch.from_numpy(np.subtract(block, before[start : start + _COLUMNS], out=block))

    @cached_property
    def products(self) -> Tensor:
        """The inner product of every two rows, from which all norms and distances follow."""
        total = torch.zeros(len(self.models), len(self.models), dtype=torch.float64)
        for block in (block for name in self.before for block in self._blocks(name)):
            total.addmm_(block, block.T)
        return total

    def reduced(self, rule: Callable[[Tensor], Tensor]) -> Tensors:
        """Returns `before`, changed by what the rule makes of each column."""
        after = {name: torch.tensor(array).contiguous() for name, array in self.before.items()}
        for name, tensor in after.items():
            parts = zip(tensor.view(-1).split(_COLUMNS), self._blocks(name), strict=False)
            for part, block in parts:
                part += rule(block)
        return after

    def combined(self, weights: Tensor) -> Tensors:
        return self.reduced(lambda block: weights @ block)


def trimmed_mean(changes: Changes, weights: Tensor, f: int, settings: Settings) -> Tensors:
    """Yin et al. 2018."""
    middle = slice(f, len(weights) - f)
    # NumPy sorts short columns several times as fast.
    return changes.reduced(lambda block: torch.from_numpy(np.sort(block, 0)[middle].mean(0)))


def median(changes: Changes, weights: Tensor, f: int, settings: Settings) -> Tensors:
    return trimmed_mean(changes, weights, (len(weights) - 1) // 2, settings)


def krum(changes: Changes, weights: Tensor, f: int, settings: Settings, keep: int = 1) -> Tensors:
    """Blanchard et al. 2017: the update that is closest to its n − f − 2 nearest neighbours."""
    squares = changes.products.diagonal()
    distances = (squares + squares[:, None] - 2 * changes.products).fill_diagonal_(torch.inf)
    scores = distances.sort().values[:, : max(1, len(weights) - f - 2)].sum(dim=1)
    best = scores.argsort(stable=True)[:keep]
    return changes.combined(torch.zeros_like(weights).index_fill_(0, best, 1 / keep))


def multi_krum(changes: Changes, weights: Tensor, f: int, settings: Settings) -> Tensors:
    return krum(changes, weights, f, settings, keep=len(weights) - f)


def geometric_median(changes: Changes, weights: Tensor, f: int, settings: Settings) -> Tensors:
    """Weiszfeld's smoothed iteration (Pillutla et al. 2022), on each update's share of it."""
    products, shares = changes.products, weights
    nearest = 1e-12 * float(products.diagonal().median()) or 1e-30
    for _ in range(500):
        towards = products @ shares
        squares = products.diagonal() - 2 * towards + shares @ towards
        shares = weights / squares.clamp(min=nearest).sqrt()
        shares /= shares.sum()
    return changes.combined(shares)


def clipped_mean(changes: Changes, weights: Tensor, f: int, settings: Settings) -> Tensors:
    """Sun et al. 2019. The server seeds the noise by the round."""
    norms, asked = changes.products.diagonal().sqrt(), settings.update_clip
    bound = float(norms.quantile(0.5)) if isinstance(asked, str) else asked
    mean = changes.combined(weights * torch.where(norms > bound, bound / norms, 1))
    return {name: t + settings.update_noise * torch.randn_like(t) for name, t in mean.items()}


Rule = Callable[[Changes, Tensor, int, Settings], Tensors]
RULES: dict[str, Rule] = {
    "median": median,
    "trimmed-mean": trimmed_mean,
    "krum": krum,
    "multi-krum": multi_krum,
    "geometric-median": geometric_median,
    "clipped-mean": clipped_mean,
}
