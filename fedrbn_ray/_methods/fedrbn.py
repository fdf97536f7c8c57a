"""FedRBN: ST users receive the AT users' BN_a, and calibrate the shared weights on it."""

import torch
from torch.nn.functional import cross_entropy

from fedrbn_ray._methods.base import Losses, Method, Passes, Step


class FedRBN(Method):
    local_bn = True
    dual_bn = True
    propagates = True
    own_settings = ("lambda", "warmup_rounds", "clip_norm")

    def st_backward(self, step: Step) -> Losses:
        """clip(λ∇ℓ_cal) + (1 − λ)∇ℓ_c"""
        f, x, y = step.f, step.x, step.y
        lambda_ = self._lambda(step.calibrate)
        if lambda_ == 0:
            return super().st_backward(step)
        # At λ = 1 this pass only keeps BN_c, and so the similarities, up to date.
        with torch.set_grad_enabled(lambda_ < 1):
            clean = cross_entropy(f(x, "clean", "train"), y)
        calibration = cross_entropy(f(x, "adv", "frozen"), y)
        (lambda_ * calibration).backward()
        f.clip_gradient(self.settings.clip_norm)
        if lambda_ < 1:
            ((1 - lambda_) * clean).backward()
        return {"clean": clean, "calibration": calibration}

    def st_passes(self, calibrate: bool) -> Passes:
        lambda_ = self._lambda(calibrate)
        passes = 3 if lambda_ == 0 else 4 if lambda_ == 1 else 6
        return Passes(needed=passes, paper=passes)

    def idle_settings(self, at_users: int, st_users: int) -> set[str]:
        idle = super().idle_settings(at_users, st_users)
        if not (at_users and st_users):
            return idle | set(self.own_settings)
        return idle if self.settings.lambda_ else idle | {"warmup_rounds", "clip_norm"}

    def _lambda(self, calibrate: bool) -> float:
        return self.settings.lambda_ if calibrate else 0
