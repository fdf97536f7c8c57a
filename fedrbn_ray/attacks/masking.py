"""Ways in which a model hides its gradient from an attack: noise, and steps that have none."""

from functools import partial

import torch
from torch import Tensor

from fedrbn_ray.attacks.objectives import input_gradient
from fedrbn_ray.attacks.slices import Function, Repeated

DRAWS = 20  # As in AutoAttack's `rand` version.
_NOISE = 4 / 255
_TOO_SENSITIVE = 5  # Trained networks gave 0.8 to 1.1, and those that round their input 17 or more.


@torch.no_grad()
def is_random(f: Function, x: Tensor) -> bool:
    """A model may draw among a few choices, so two equal answers would prove little."""
    first = f(x)
    return any(not f(x).allclose(first, 0, 0, equal_nan=True) for _ in range(8))


def averaged(f: Function) -> Function:
    """Returns `f` with its logits and their gradient averaged over its noise (Athalye et al.)."""
    return partial(Repeated.apply, f, DRAWS)


def has_gradient(gradient: Tensor) -> Tensor:
    return gradient.nan_to_num().flatten(1).any(1)


def misleads(f: Function, x: Tensor, y: Tensor) -> bool:
    """Returns whether small noise moves the logits far more than their gradient admits, as it does
    if most of the image passes a step that has none."""

    def leads(logits: Tensor) -> Tensor:
        return logits.gather(1, y[:, None])[:, 0] - logits.mean(1)

    generator = torch.Generator(x.device).manual_seed(0)
    a, b = (x + torch.empty_like(x).uniform_(-_NOISE, _NOISE, generator=generator) for _ in "ab")
    gradient = input_gradient(f, a, y, lambda logits: leads(logits).sum())
    return bool((leads(f(a)) - leads(f(b))).norm() > _TOO_SENSITIVE * (gradient * (a - b)).norm())
