"""FedRob (Reisizadeh et al. 2020): an AT user trains against an affine shift Λx + δ."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from fedrbn_ray.methods.base import Method, Passes
from fedrbn_ray.methods.views import Step
from fedrbn_ray.utils.errors import TooLargeError

_ASCENT_STEPS = 2
_LARGEST_SIDE = 48  # Λ is then 191 MB, for every AT user.


class FedRob(Method):
    reads = ("fedrob_penalty",)

    def __init__(self) -> None:
        settings = self.settings
        self._entries = (3 * settings.image_size**2) ** 2
        if settings.image_size > _LARGEST_SIDE:
            raise TooLargeError(
                f"fedrob keeps a {4 * self._entries / 1e9:,.1f} GB matrix for each AT user at "
                f"image_size {settings.image_size}, and takes {_LARGEST_SIDE} at most"
            )

    def at_loss(self, step: Step) -> Tensor:
        x, kept = step.x.flatten(1), step.kept
        if not kept:
            # Λ is kept as Λ − I, whose small entries would be lost beside the diagonal's 1.
            size = x.shape[1]
            kept |= {"offset": x.new_zeros(size, size), "delta": x.new_zeros(size)}
        shift = partial(_shift, step.x, kept["offset"], kept["delta"])

        f = step.f.fixed("adv")
        for _ in range(_ASCENT_STEPS):
            shifted = shift().requires_grad_()
            loss = cross_entropy(f(shifted), step.y, reduction="sum")
            (gradient,) = torch.autograd.grad(loss, shifted)
            # A step of 1/(2c) on loss − c(‖Λ − I‖² + ‖δ‖²) cancels the old Λ − I and δ exactly.
            gradient = gradient.flatten(1) / (2 * self.settings.fedrob_penalty)
            torch.mm(gradient.T, x, out=kept["offset"])
            torch.sum(gradient, dim=0, out=kept["delta"])

        step.add_macs(self._passes(at=True, calibrate=True).other_macs * len(x))
        adv = cross_entropy(step.f(shift(), "adv"), step.y)
        step.log(adv=adv)
        return adv

    def _passes(self, at: bool, calibrate: bool) -> Passes:
        if not at:
            return super()._passes(at, calibrate)
        # Each ascent step applies Λ and forms its gradient, and the descent step applies it.
        products = (2 * _ASCENT_STEPS + 1) * self._entries
        return Passes(2 * _ASCENT_STEPS + 3, 3 * _ASCENT_STEPS + 3, other_macs=products)

    def _ignored(self, at_users: int, st_users: int) -> set[str]:
        return set(() if at_users else self.reads)


def _shift(x: Tensor, offset: Tensor, delta: Tensor) -> Tensor:
    return x + torch.addmm(delta, x.flatten(1), offset.T).view(x.shape)
