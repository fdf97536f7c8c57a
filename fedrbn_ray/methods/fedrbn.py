"""FedRBN: ST users receive the AT users' BN_a, and calibrate the shared weights on it."""

from collections.abc import Collection, Sequence
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from fedrbn_ray.methods.base import Method, Passes
from fedrbn_ray.methods.views import ByUser, ServerRound, Step
from fedrbn_ray.models.arrays import Arrays, Tensors, to_arrays, to_tensors
from fedrbn_ray.utils.errors import InputError


class Propagation(Method):
    """An ST user's BN_a is a mixture of the AT users', weighted by how alike their BN_c is."""

    local_bn = True
    dual_bn = True
    propagates = True

    def propagate(self, server: ServerRound, sources: ByUser, targets: ByUser) -> ByUser:
        if not (self.propagates and sources and targets):
            return {}
        alpha = _uniform(sources, targets)
        if self.settings.weights == "cosine":
            clean = (_stacked(users, server.bn_layers, "clean") for users in (sources, targets))
            similarity = self.bn_similarity(server, *clean)
            if getattr(similarity, "shape", None) != alpha.shape:
                raise InputError(
                    "bn_similarity must return a tensor with a row for each target and a column "
                    f"for each source, here {len(targets)} by {len(sources)}"
                )
            # Shifted before the division, which a tiny temperature would overflow.
            similarity = similarity.double() - similarity.amax(dim=1, keepdim=True)
            alpha = (similarity / self.settings.temperature).softmax(dim=1)
        server.log_alpha(alpha)
        return _mixed(alpha, server.bn_layers, sources, targets)

    def bn_similarity(self, server: ServerRound, sources: Tensors, targets: Tensors) -> Tensor:
        """The mean cosine. Both hold every `<layer>.clean_mean` and `<layer>.clean_var`, with a row
        for each user."""
        cosines = (_directions(targets[name]) @ _directions(sources[name]).T for name in sources)
        return sum(cosines, torch.tensor(0)) / len(sources)


class FedRBN(Propagation):
    reads: ClassVar[tuple[str, ...]] = ("lambda", "warmup_rounds", "clip_norm")

    def st_loss(self, step: Step) -> Tensor | None:
        """clip(λ∇ℓ_cal) + (1 − λ)∇ℓ_c. The first term is left in the gradient."""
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


def propagate_uniformly(
    layers: list[str], local: dict[int, Arrays], sources: list[int], targets: list[int]
) -> dict[int, Arrays]:
    """All users' local tensors under `--test-bn adv-uniform`."""
    if not (sources and targets):
        return dict(local)
    giving, taking = ({k: to_tensors(local[k]) for k in users} for users in (sources, targets))
    mixed = _mixed(_uniform(giving, taking), layers, giving, taking)
    return {k: own | to_arrays(mixed.get(k, {}), "BN_a") for k, own in local.items()}


def _uniform(sources: Collection[int], targets: Collection[int]) -> Tensor:
    return torch.full((len(targets), len(sources)), 1 / len(sources), dtype=torch.float64)


def _mixed(alpha: Tensor, layers: Sequence[str], sources: ByUser, targets: ByUser) -> ByUser:
    mixtures = {name: alpha @ rows for name, rows in _stacked(sources, layers, "adv").items()}
    return {
        user: {name: rows[row].to(own[name].dtype) for name, rows in mixtures.items()}
        for row, (user, own) in enumerate(targets.items())
    }


def _stacked(users: ByUser, layers: Sequence[str], statistics: str) -> Tensors:
    names = (f"{layer}.{statistics}_{moment}" for layer in layers for moment in ("mean", "var"))
    return {name: torch.stack([own[name] for own in users.values()]).double() for name in names}


def _directions(rows: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(rows, dim=1, keepdim=True)
    return rows / norms.where(norms > 0, 1)  # The cosine of a zero vector is 0.
