"""A user's optimiser in one round."""

import math
from collections.abc import Callable
from functools import partial

import torch

from fedrbn_ray.config.schema import Settings
from fedrbn_ray.config.values import counts
from fedrbn_ray.models.network import Network


def learning_rate(settings: Settings, round_: int) -> float:
    if settings.lr_schedule == "constant":
        return settings.lr
    if settings.lr_schedule == "step":
        passed = sum(round_ > milestone for milestone in counts(settings.lr_milestones))
        return settings.lr * settings.lr_decay**passed
    return settings.lr * (1 + math.cos(math.pi * (round_ - 1) / settings.rounds)) / 2


def descent(f: Network, settings: Settings, round_: int) -> Callable[[], None]:
    """The function that takes a step, and uses the gradient up."""
    lr = learning_rate(settings, round_)
    name, decay = settings.optimizer, settings.weight_decay
    if name == "sgd" and not (settings.momentum or decay):
        return partial(f.descend, lr)
    parameters = f.all_parameters.values()  # One that has no gradient is left alone.
    optimizer: torch.optim.Optimizer
    if name in ("sgd", "nesterov"):
        momentum, nesterov = settings.momentum, name == "nesterov"
        optimizer = torch.optim.SGD(parameters, lr, momentum, weight_decay=decay, nesterov=nesterov)
    else:
        kind = torch.optim.AdamW if name == "adamw" else torch.optim.Adam
        optimizer = kind(parameters, lr, weight_decay=decay)

    def descend() -> None:
        f.train()
        optimizer.step()
        optimizer.zero_grad()

    return descend
