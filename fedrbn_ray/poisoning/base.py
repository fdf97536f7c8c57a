"""The hooks of a poisoning attack, and what its users know. Their defaults are honest."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from fedrbn_ray.config.schema import Settings
from fedrbn_ray.methods.views import UserInfo
from fedrbn_ray.models.arrays import Arrays, Tensors, to_tensors
from fedrbn_ray.models.dual_bn import STATISTICS


@dataclass(frozen=True)
class Coalition:
    """What the malicious users know once a round's users have trained. Hooks receive it as
    `coalition`. Its tensors are copies, on the CPU.
    """

    round: int
    """The round, counted from 1."""
    users: Sequence[UserInfo]
    """The malicious users who trained in this round, by id."""
    honest_users: Sequence[UserInfo]
    """The honest ones. There may be none, if only some users train in a round."""
    weight: float
    """The malicious users' share of the weighted mean, all together."""
    _build: Callable[[Arrays], nn.Module]
    _fetch: Callable[[int], tuple[Tensor, Tensor]]
    _parameters: Arrays  # As they were sent.
    _models: Mapping[int, Arrays]

    @cached_property
    def updates(self) -> Tensor:
        """A row for each of `users`: how training changed the shared parameters, as one vector."""
        return self._updates(self.users)

    @cached_property
    def honest_updates(self) -> Tensor:
        """The same for each of `honest_users`."""
        return self._updates(self.honest_users)

    def statistics(self, user: UserInfo) -> Tensors:
        """Returns the true BN statistics of any of these users: each `<layer>.clean_mean` and
        `.clean_var` and, under dual BN, `.adv_mean` and `.adv_var`.
        """
        model = self._models[user.id]
        return to_tensors({name: model[name] for name in model if name.endswith(STATISTICS)})

    def model(self, user: UserInfo) -> nn.Module:
        """Returns the model that any of these users has just trained, in evaluation mode, from
        images in [0, 1] to logits.
        """
        return self._build(self._models[user.id])

    def data(self, user: UserInfo) -> tuple[Tensor, Tensor]:
        """Returns any of these users' training images, in [0, 1], and their labels."""
        return self._fetch(user.id)

    def _updates(self, users: Sequence[UserInfo]) -> Tensor:
        before = np.concatenate([each.ravel() for each in self._parameters.values()])
        rows = np.empty((len(users), len(before)), before.dtype)
        for row, user in zip(rows, users, strict=True):
            np.concatenate([self._models[user.id][n].ravel() for n in self._parameters], out=row)
        return torch.from_numpy(np.subtract(rows, before, out=rows))


class Poisoning:
    """The base class of every poisoning attack. Override any of its hooks. An instance lasts for
    one round of one user, or of the coalition.
    """

    scale: float = 1
    """The attack's strength. `--poisoning-scale` replaces it."""
    settings: Settings
    """The run's settings, as attributes, without `rounds` and those of the method."""
    num_classes: int
    """How many classes the data has."""

    def batch(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the images and labels that a malicious user trains on, in place of this batch.
        The images are in [0, 1] and augmented, and their number and shape must stay.
        """
        return images, labels

    def updates(self, coalition: Coalition) -> Tensor:
        """Returns what the malicious users send in place of `coalition.updates`: a row for each of
        them, or one vector for all.
        """
        return coalition.updates

    def statistics(self, coalition: Coalition, user: UserInfo) -> Tensors:
        """Returns the BN statistics that a malicious user reports, for any of the names in
        `coalition.statistics(user)`. With local BN, the user goes on training with the true ones.
        """
        return {}

    def trigger(self, images: Tensor) -> Tensor:
        """Returns these images, in [0, 1], with a backdoor's trigger. An attack that overrides this
        gets the score `asr`: how often they are then classified as `--backdoor-target`.
        """
        return images

    def _overrides(self, hook: str) -> bool:
        return getattr(type(self), hook) is not getattr(Poisoning, hook)


def fits(given: object, like: Tensor, most: int) -> bool:
    """Returns whether a hook gave a tensor of that shape, with values from 0 to `most`."""
    if not (isinstance(given, Tensor) and given.shape == like.shape):
        return False
    return bool(((given > -1e-3) & (given < most + 1e-3)).all())  # Interpolation rounds.
