"""The attack behind `worst_ra`: PGD on the margin to each of an image's nearest classes in turn.

It is a short form of MultiTargeted (Gowal et al. 2019), and no scale of the logits changes it.
"""

import torch
from torch import Tensor

from fedrbn_ray.attacks.norms import BALLS
from fedrbn_ray.attacks.objectives import input_gradient, without
from fedrbn_ray.attacks.slices import Function
from fedrbn_ray.config.attack import Attack

_TARGETS = 4
_STEP_SIZES = (2, 2, 1, 1, 0.5, 0.5, 0.25, 0.125)  # In units of ε.


def attack_nearest_classes(f: Function, x: Tensor, y: Tensor, attack: Attack) -> Tensor:
    """Returns for each image the first one in `attack`'s ball that fools `f`, or else the last."""
    attacked, logits = x.clone(), f(x)
    left = torch.arange(len(x), device=x.device)
    for target in without(logits, y).topk(min(_TARGETS, logits.shape[1] - 1)).indices.T:
        attacked[left] = tried = _toward(f, x[left], y[left], target[left], attack)
        if not len(left := left[f(tried).argmax(1) == y[left]]):
            break
    return attacked


def _toward(f: Function, x: Tensor, y: Tensor, target: Tensor, attack: Attack) -> Tensor:
    def lead(logits: Tensor) -> Tensor:
        return (logits.gather(1, target[:, None]) - logits.gather(1, y[:, None])).sum()

    x = (ball := BALLS[attack.norm.lower()](x, attack.epsilon)).project(x)
    for size in _STEP_SIZES:
        x = ball.step(x, input_gradient(f, x, y, lead), size * attack.epsilon)
    return x
