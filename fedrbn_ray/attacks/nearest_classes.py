"""The attack behind `worst_ra`: PGD on the margin to each of an image's nearest classes in turn.

It is a short form of MultiTargeted (Gowal et al. 2019), and no scale of the logits changes it.
"""

import torch
from torch import Tensor

from fedrbn_ray.attacks.objectives import Function, input_gradient, without
from fedrbn_ray.attacks.pgd import ball

_TARGETS = 4
_STEP_SIZES = (2, 2, 1, 1, 0.5, 0.5, 0.25, 0.125)  # In units of ε.


def attack_nearest_classes(f: Function, x: Tensor, y: Tensor, epsilon: float) -> Tensor:
    """Returns for each image the first attacked one that fools `f`, or else the last."""
    attacked, logits = x.clone(), f(x)
    left = torch.arange(len(x), device=x.device)
    for target in without(logits, y).topk(min(_TARGETS, logits.shape[1] - 1)).indices.T:
        attacked[left] = tried = _toward(f, x[left], y[left], target[left], epsilon)
        if not len(left := left[f(tried).argmax(1) == y[left]]):
            break
    return attacked


def _toward(f: Function, x: Tensor, y: Tensor, target: Tensor, epsilon: float) -> Tensor:
    def lead(logits: Tensor) -> Tensor:
        return (logits.gather(1, target[:, None]) - logits.gather(1, y[:, None])).sum()

    low, high = ball(x, epsilon)
    x = x.clamp(low, high)
    for size in _STEP_SIZES:
        x = x.add(input_gradient(f, x, y, lead).sign(), alpha=size * epsilon).clamp_(low, high)
    return x
