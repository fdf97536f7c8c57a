"""Two ways in which a model hides its gradient from an attack: noise, and steps that have none."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fedrbn_ray.attacks.objectives import Function

DRAWS = 20  # As in AutoAttack's `rand` version.


@torch.no_grad()
def is_random(f: Function, x: Tensor) -> bool:
    """A model may draw among a few choices, so two equal answers would prove little."""
    first = f(x)
    return any(not f(x).allclose(first, 0, 0, equal_nan=True) for _ in range(8))


class _Averaged(torch.autograd.Function):
    """Draws anew for the backward pass, so it needs the memory of one pass only."""

    @staticmethod
    def forward(context: Any, f: Function, x: Tensor) -> Tensor:
        context.f = f
        context.save_for_backward(x)
        return torch.stack([f(x.detach()) for _ in range(DRAWS)]).mean(0)

    @staticmethod
    def backward(context: Any, *outer: Tensor) -> tuple[None, Tensor]:
        x = context.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            draws = (torch.autograd.grad(context.f(x), x, outer)[0] for _ in range(DRAWS))
            return None, sum(draws, torch.zeros_like(x)) / DRAWS


def averaged(f: Function) -> Function:
    """Returns `f` with its logits and their gradient averaged over its noise (Athalye et al.)."""
    return partial(_Averaged.apply, f)


def has_gradient(gradient: Tensor) -> Tensor:
    return gradient.nan_to_num().flatten(1).any(1)
