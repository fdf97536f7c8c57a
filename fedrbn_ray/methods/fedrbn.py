"""FedRBN: ST users receive the AT users' BN_a, and calibrate the shared weights on it."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from fedrbn_ray.methods.base import Method, Passes
from fedrbn_ray.methods.robust_propagation import clipped_median
from fedrbn_ray.methods.views import ByUser, ServerRound, Step
from fedrbn_ray.models.arrays import Arrays, Tensors
from fedrbn_ray.models.kernels.row_blocks import by_rows
from fedrbn_ray.utils.errors import InputError

_Users = Mapping[int, Tensors] | Mapping[int, Arrays]
_PAIRS_IN_FLOAT64 = 250_000  # Of an ST and an AT user. Float32 is twice as fast.


class Propagation(Method):
    """An ST user's BN_a is a mixture of the AT users', weighted by how alike their BN_c is."""

    local_bn = True
    dual_bn = True
    propagates = True

    def propagate(self, server: ServerRound, sources: ByUser, targets: ByUser) -> ByUser:
        """Gives each ST user a mixture of the AT users' BN_a. The weights α are the softmax of
        `bn_similarity` at `--temperature`, or equal under `--weights uniform`. Under
        `--propagation robust`, it gives their clipped median instead.
        """
        rows = transferred(self, server, sources, targets)
        by_user = zip(targets, zip(*rows.values(), strict=True), strict=False)
        return {user: dict(zip(rows, own, strict=True)) for user, own in by_user}

    def bn_similarity(self, server: ServerRound, sources: Tensors, targets: Tensors) -> Tensor:
        """Returns a matrix of similarities, with a row for each target and a column for each
        source. The default is the mean cosine over all layers' means and variances.

        Both arguments hold every `<layer>.clean_mean` and `<layer>.clean_var`, with a row for each
        user.
        """
        count, known = (len(next(iter(each.values()))) for each in (targets, sources))
        dtype = _precision(count, known)

        def directions(users: Tensors, rows: slice) -> Tensor:
            return torch.cat([_unit(users[name][rows]).to(dtype) for name in sources], dim=1)

        theirs = directions(sources, slice(None)).T
        return by_rows(lambda k: (directions(targets, k) @ theirs).double() / len(sources), count)


class FedRBN(Propagation):
    """FedRBN, to subclass for a variant of it. It turns on `local_bn`, `dual_bn` and `propagates`,
    and reads `lambda`, `warmup_rounds` and `clip_norm`.
    """

    reads: ClassVar[tuple[str, ...]] = ("lambda", "warmup_rounds", "clip_norm")

    def st_loss(self, step: Step) -> Tensor | None:
        """Gives an ST user the gradient clip(λ∇ℓ_cal) + (1 − λ)∇ℓ_c.

        The hook backpropagates the first term itself and leaves it in the gradient. It returns only
        (1 − λ)ℓ_c, or `None` at λ = 1. Until `step.calibrate` is true, λ counts as 0.
        """
        f, x, y = step.f, step.x, step.y
        lambda_ = self._lambda(step.calibrate)
        if lambda_ == 0:
            return super().st_loss(step)
        # At λ = 1 this pass only keeps BN_c, and so the similarities, up to date.
        with torch.set_grad_enabled(lambda_ < 1):
            clean = cross_entropy(f(x, "clean"), y)
        calibration = cross_entropy(f(x, "adv", "frozen"), y)
        step.log(clean=clean, calibration=calibration)
        (lambda_ * calibration).backward()
        f.clip_gradient(self.settings.clip_norm)
        return (1 - lambda_) * clean if lambda_ < 1 else None

    def _passes(self, at: bool, calibrate: bool) -> Passes:
        if at or not (lambda_ := self._lambda(calibrate)):
            return super()._passes(at, calibrate)
        return Passes(4, 4) if lambda_ == 1 else Passes(6, 6)

    def _ignored(self, at_users: int, st_users: int) -> set[str]:
        if not (at_users and st_users):
            return set(self.reads)
        return set() if self.settings.lambda_ else {"warmup_rounds", "clip_norm"}

    def _lambda(self, calibrate: bool) -> float:
        return self.settings.lambda_ if calibrate else 0


def transferred(
    method: Propagation, server: ServerRound, sources: _Users, targets: _Users
) -> Tensors:
    """BN_a, with a row for each target."""
    if not (method.propagates and sources and targets):
        return {}
    if method.settings.propagation == "robust":
        layers, first = server.bn_layers, sources[min(sources)]
        theirs = _stacked(sources, layers, "clean") | _stacked(sources, layers, "adv")
        own = _stacked(targets, layers, "clean")
        rows = (item for layer in layers for item in clipped_median(theirs, own, layer).items())
        return {name: each.to(_dtype(first[name])) for name, each in rows}
    if method.settings.weights != "cosine":
        alpha = _uniform(sources, targets)
    else:
        clean = (_stacked(users, server.bn_layers, "clean") for users in (sources, targets))
        similarity = method.bn_similarity(server, *clean)
        if getattr(similarity, "shape", None) != (len(targets), len(sources)):
            raise InputError(
                "bn_similarity must return a tensor with a row for each target and a column "
                f"for each source, here {len(targets)} by {len(sources)}"
            )
        temperature = method.settings.temperature
        alpha = by_rows(lambda rows: _softmax(similarity[rows], temperature), len(targets))
    server.log_alpha(alpha)
    return _mixed(alpha, server.bn_layers, sources)


def propagate_uniformly(
    layers: list[str], local: dict[int, Arrays], sources: list[int], targets: list[int]
) -> dict[int, Arrays]:
    """All users' local tensors under `--test-bn adv-uniform`."""
    if not (sources and targets):
        return dict(local)
    giving, taking = ({k: local[k] for k in users} for users in (sources, targets))
    return with_rows(local, targets, _mixed(_uniform(giving, taking), layers, giving))


def with_rows(local: dict[int, Arrays], users: list[int], rows: Tensors) -> dict[int, Arrays]:
    arrays = {name: each.numpy(force=True) for name, each in rows.items()}
    return local | {
        user: local[user] | {name: each[row] for name, each in arrays.items()}
        for row, user in enumerate(users)
    }


def _uniform(sources: _Users, targets: _Users) -> Tensor:
    return torch.full((len(targets), len(sources)), 1 / len(sources), dtype=torch.float64)


def _softmax(similarity: Tensor, temperature: float) -> Tensor:
    # Shifted before the division, which a tiny temperature would overflow.
    shifted = similarity.double() - similarity.amax(dim=1, keepdim=True)
    return (shifted / temperature).softmax(dim=1)


def _mixed(alpha: Tensor, layers: Sequence[str], sources: _Users) -> Tensors:
    theirs, dtype = _stacked(sources, layers, "adv"), _precision(*alpha.shape)
    if not theirs:
        return {}
    joined, first = torch.cat(list(theirs.values()), dim=1).to(dtype), sources[min(sources)]
    # Smaller weights change nothing in float32, and would make subnormals, which are slow.
    least = 1e-20 if dtype == torch.float32 else 0
    mixed = by_rows(lambda k: torch.threshold(alpha[k].to(dtype), least, 0) @ joined, len(alpha))
    parts = zip(theirs, mixed.split([each.shape[1] for each in theirs.values()], 1), strict=True)
    return {name: part.to(_dtype(first[name])) for name, part in parts}


def _precision(targets: int, sources: int) -> torch.dtype:
    return torch.float64 if targets * sources <= _PAIRS_IN_FLOAT64 else torch.float32


def _stacked(users: _Users, layers: Sequence[str], statistics: str) -> Tensors:
    names = (f"{layer}.{statistics}_{moment}" for layer in layers for moment in ("mean", "var"))
    return {name: _stack([own[name] for own in users.values()]) for name in names}


def _stack(rows: list[Any]) -> Tensor:
    if isinstance(rows[0], Tensor):
        return torch.stack(rows).double()
    return torch.from_numpy(np.array(rows, np.float64))


def _dtype(values: Any) -> torch.dtype:
    return (values if isinstance(values, Tensor) else torch.tensor(values)).dtype


def _unit(rows: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(rows, dim=1, keepdim=True)
    return rows / norms.where(norms > 0, 1)  # The cosine of a zero vector is 0.
