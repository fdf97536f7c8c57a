"""A user's optimiser in one round."""

import math
from collections.abc import Callable
from functools import partial

import torch

from fedrbn_ray.config.schema import Settings
from fedrbn_ray.models.network import Network


def learning_rate(settings: Settings, round_: int) -> float:
    if settings.lr_schedule == "constant":
        return settings.lr
    return settings.lr * (1 + math.cos(math.pi * (round_ - 1) / settings.rounds)) / 2


def descent(f: Network, settings: Settings, round_: int) -> Callable[[], None]:
    """The function that takes a step, and uses the gradient up."""
    lr = learning_rate(settings, round_)
    if not (settings.momentum or settings.weight_decay):
        return partial(f.descend, lr)
    parameters = f.all_parameters.values()  # One that has no gradient is left alone.
    sgd = torch.optim.SGD(parameters, lr, settings.momentum, weight_decay=settings.weight_decay)

    def descend() -> None:
        f.train()
        sgd.step()
        sgd.zero_grad()

    return descend
