"""What a method's hooks are shown: of a user's round, of a mini-batch, and of the server."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedrbn_ray.attacks.pgd import PGD
from fedrbn_ray.models.arrays import Arrays, Tensors, to_tensors
from fedrbn_ray.models.network import Network
from fedrbn_ray.models.transfers import to_device
from fedrbn_ray.utils.errors import InputError

ByUser = Mapping[int, Tensors]


@dataclass(frozen=True)
class UserInfo:
    """What the server knows of a user."""

    id: int
    """The user's number, from 0, as in `users.csv`."""
    domain: str
    """The name of the user's domain."""
    at: bool
    """Whether this is an AT user."""
    images: int
    """How many training images the user has."""
    losses: Mapping[str, float]
    """The means of what the user logged when they last trained. By default those are `clean` and,
    for an AT user, `adv`.
    """
    trained: bool = False
    """Whether the user has trained in any round so far."""
    attack_steps: int = 0
    """The user's attack steps in training, which are 0 for an ST user."""


@dataclass(kw_only=True)
class UserRound:
    """One round of one user. Hooks receive it as `user_round`."""

    f: Network
    """The user's network. Call it for logits."""
    round: int
    """The round, counted from 1."""
    user: UserInfo
    """Whose round this is."""
    class_counts: Tensor
    """How many training images the user has of each class."""
    calibrate: bool
    """Whether an AT user has trained. **It waits for the warm-up only if the method reads
    `warmup_rounds`**, as `FedRBN` does.
    """
    lr: float
    """This round's learning rate."""
    epochs: int
    """How many epochs the user trains in this round. `start_user_round` may change it."""
    received: Mapping[str, Tensor]
    """The shared tensors, as they were when the round began."""
    extras: Mapping[str, Tensor]
    """What `broadcast_extras` and `user_extras` sent along."""
    kept: Tensors
    """A dict of tensors that stays with the user from round to round. It starts empty."""
    batches: Callable[[], Iterator["Step"]]
    """Call it for a `Step` for each batch of the user's training images, in order and without
    augmentation.
    """
    _pgd: PGD
    _steps_an_epoch: int

    @property
    def steps(self) -> int:
        """How many steps the user takes in this round, over all local epochs."""
        return self.epochs * self._steps_an_epoch

    def add_macs(self, macs: int) -> None:
        """Adds work that was done outside `f` to the user's cost."""
        self.f.passes["other"] += int(macs)


@dataclass(kw_only=True)
class Step(UserRound):
    """One mini-batch. Hooks receive it as `step`, and it also has everything in `UserRound`."""

    x: Tensor
    """The batch's images. A hook may replace them, and the default hooks then use the new ones."""
    y: Tensor
    """Their labels, which a hook may replace too."""
    indices: Tensor
    """Each image's place among the user's training images, which never changes."""
    augment: Callable[[Tensor], Tensor] = torch.clone
    """Crops, flips and turns a tensor that is shaped like `x`, just as `x` was. Gradients pass
    through it.
    """
    _losses: Tensors = field(default_factory=dict)
    _augmented: "Augmented | None" = None

    @cached_property
    def views(self) -> Tensor:
        """A row of float64 for each image, which stands for how it was cropped, flipped and turned.
        Keep and repeat rows, but do not make up your own. They are empty if `x` is not augmented.
        """
        if not self._augmented:
            return self.x.new_empty((len(self.y), 0), dtype=torch.float64)
        return to_device(self._augmented.draws.astype(np.float64), self.x.device)

    def with_views(self, views: Tensor) -> "Step":
        """Returns this step with other `views`, and with the `x` and `augment` that they give. A
        row of NaN leaves that image as it is. It augments the stored images anew, so call it
        before you change `x`. On a GPU, it waits for the device.
        """
        ours, augmented = self.views, self._augmented
        if not torch.is_tensor(views) or (views.shape, views.dtype) != (ours.shape, ours.dtype):
            like = f"a float64 tensor of shape {tuple(ours.shape)}, like step.views"
            why = "" if augmented else ". This step is not augmented, as none from batches() is"
            raise InputError(f"with_views needs {like}{why}")
        if not augmented:
            return self
        if self.x is not augmented.x or edits(self.x) != augmented.edits:
            raise InputError("with_views would undo your change to step.x, so call it first")
        other = augmented.again(ours.where(views.isnan(), views).numpy(force=True))
        return replace(self, x=other.x, augment=other.augment, _augmented=other._augmented)

    def log(self, **losses: Tensor) -> None:
        """Records losses, each a mean over the batch. Each becomes the column `<name>_loss` of
        `rounds.csv`, and an entry of `UserInfo.losses`.
        """
        for name, loss in losses.items():
            self._losses[name] = torch.as_tensor(loss).detach().reshape(())


class Augmented(NamedTuple):
    """How a step's images were augmented, and how to do it in another way."""

    x: Tensor
    edits: int
    draws: NDArray[Any]
    again: Callable[[NDArray[Any]], Step]


def edits(x: Tensor) -> int:
    """How often it has been changed in place. PyTorch does not count in inference mode."""
    return 0 if x.is_inference() else x._version


@dataclass(frozen=True)
class ServerRound:
    """The server in one round. Hooks receive it as `server`. Its tensors are copies, on the CPU."""

    round: int
    """The round, counted from 1."""
    users: Sequence[UserInfo]
    """Every user, by id."""
    bn_layers: Sequence[str]
    """The names of the BN layers."""
    parameter_names: Sequence[str]
    """The shared tensors that train. This leaves out frozen ones and BN's running statistics."""
    kept: Tensors
    """A dict of tensors that stays with the server from round to round. It starts empty."""
    _shared: Arrays
    _local: Mapping[int, Arrays]
    _logged: dict[str, float]
    _alphas: list[Tensor]

    @cached_property
    def shared(self) -> Tensors:
        """The shared tensors as the round began. In `propagate`, they are as the round ends."""
        return to_tensors(self._shared)

    def local(self, user: int) -> Tensors:
        """Returns the local tensors of the user with this id."""
        return to_tensors(self._local[user])

    def log(self, **values: float | Tensor) -> None:
        """Records numbers. Each becomes the column `server.<name>` of `rounds.csv`."""
        self._logged.update((name, float(value)) for name, value in values.items())

    def log_alpha(self, alpha: Tensor) -> None:
        """In `propagate`, records the weights for `alpha.csv`, with a row for each target and a
        column for each source.
        """
        self._alphas[:] = [alpha.detach()]


@dataclass(frozen=True)
class Updates:
    """What this round's users sent back. `aggregate` receives it as `updates`. Every list is in the
    order of `users`.
    """

    users: Sequence[UserInfo]
    """The users who trained, by id, with this round's losses."""
    weights: Sequence[float]
    """Their weights from `aggregation_weights`, scaled to add up to 1."""
    mean: Tensors
    """The mean of their shared tensors, with those weights."""
    extras: Sequence[Tensors]
    """What `end_user_round` returned for each of them."""
    _models: Sequence[Arrays] | None

    @cached_property
    def models(self) -> Sequence[Tensors]:
        """Each user's shared tensors after training, which may be huge or not finite. An
        aggregator gets them, and a method if it sets `needs_models`.
        """
        if self._models is None:
            raise InputError("to read updates.models, a method must have needs_models = True")
        return [to_tensors(model) for model in self._models]
