"""The attacks that score a model, by name."""

from collections.abc import Callable

import torch
from torch import Tensor

from fedrbn_ray.attacks.autoattack import AutoAttack
from fedrbn_ray.attacks.corruptions import Corruption
from fedrbn_ray.attacks.pgd import CW, PGD
from fedrbn_ray.attacks.slices import Function
from fedrbn_ray.attacks.square import Square
from fedrbn_ray.config.attack import Attack


def make_attack(
    attack: Attack, generator: torch.Generator, warnings: set[str], random: bool = False
) -> Callable[[Function, Tensor, Tensor], Tensor]:
    if attack.kind == "autoattack":
        version = "rand" if random else "standard"
        return AutoAttack(attack.epsilon, generator.initial_seed(), warnings, version, attack.norm)
    if attack.corruption and attack.severity:
        return Corruption(attack.corruption.replace("-", "_"), attack.severity)
    assert attack.steps is not None
    if attack.name == "square":
        return Square(attack.epsilon, attack.steps, generator)
    assert attack.step_size is not None
    kind = CW if attack.kind == "cw" else PGD
    start = None if attack.kind == "fgsm" or attack.start == "none" else generator
    return kind(attack.epsilon, attack.steps, start, attack.step_size, attack.norm.lower())
