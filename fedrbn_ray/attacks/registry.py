"""The attacks of `evaluate`, by name."""

from collections.abc import Callable

import torch
from torch import Tensor

from fedrbn_ray.attacks.autoattack import AutoAttack
from fedrbn_ray.attacks.l2_pgd import L2PGD
from fedrbn_ray.attacks.pgd import PGD, Function
from fedrbn_ray.attacks.square import Square
from fedrbn_ray.config.evaluation import Attack


def make_attack(
    attack: Attack, generator: torch.Generator, warnings: set[str]
) -> Callable[[Function, Tensor, Tensor], Tensor]:
    if attack.name == "autoattack":
        return AutoAttack(attack.epsilon, generator.initial_seed(), warnings)
    assert attack.steps is not None
    if attack.name == "square":
        return Square(attack.epsilon, attack.steps, generator)
    assert attack.step_size is not None
    kind = L2PGD if attack.name == "pgd-l2" else PGD
    start = None if attack.name == "fgsm" else generator
    return kind(attack.epsilon, attack.steps, start, attack.step_size)
