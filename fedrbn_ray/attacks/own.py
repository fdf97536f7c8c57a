"""An attack of the user's own, held to the threat model."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from fedrbn_ray.attacks.norms import BALLS
from fedrbn_ray.config.attack import Attack
from fedrbn_ray.utils.errors import InputError

_ROUNDING = 1e-5


def own_attack(
    function: Callable[..., object],
    model: nn.Module,
    attack: Attack,
    _: object,
    x: Tensor,
    y: Tensor,
) -> Tensor:
    """It gets an ordinary `model`, in place of the function that our attacks get."""
    with torch.enable_grad():
        images = x.clone(memory_format=torch.contiguous_format)
        attacked = function(model, images, y.clone(), attack.epsilon)
    if not isinstance(attacked, Tensor) or attacked.shape != x.shape:
        raise InputError(f"the attack {attack.name} must return a tensor of shape {[*x.shape]}")
    attacked = torch.empty_like(x).copy_(attacked.detach())
    inside = BALLS[attack.norm.lower()](x, attack.epsilon).project(attacked)
    if not (beyond := float((attacked - inside).abs().max())) <= _ROUNDING:
        raise InputError(
            f"the attack {attack.name} must keep within [0, 1] and the {attack.norm} radius "
            f"{attack.epsilon:g}, but a pixel is {beyond:.2g} beyond"
        )
    return inside
