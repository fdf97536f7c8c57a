"""FedRBN: ST users receive the AT users' BN_a, and calibrate the shared weights on it."""

from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from fedrbn_ray._methods.base import Method, Passes, Step


class FedRBN(Method):
    local_bn = True
    dual_bn = True
    propagates = True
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

    def _idle(self, at_users: int, st_users: int) -> set[str]:
        if not (at_users and st_users):
            return set(self.reads)
        return set() if self.settings.lambda_ else {"warmup_rounds", "clip_norm"}

    def _lambda(self, calibrate: bool) -> float:
        return self.settings.lambda_ if calibrate else 0
