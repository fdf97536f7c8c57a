"""The hooks of a method. Their defaults are federated adversarial training."""

import pkgutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from torch import Tensor
from torch.nn.functional import cross_entropy

from fedrbn_ray._attacks.pgd import PGD
from fedrbn_ray._data.users import User
from fedrbn_ray._models.network import Network
from fedrbn_ray._settings.catalogue import METHODS
from fedrbn_ray._settings.schema import Settings

Losses = dict[str, Tensor]


@dataclass(frozen=True)
class Step:
    """One mini-batch of one user."""

    f: Network
    x: Tensor
    y: Tensor
    attack: PGD
    calibrate: bool  # The warm-up is over, and an AT user has trained.
    received: Mapping[str, Tensor]  # The shared tensors, as the round began.
    kept: dict[str, Tensor]  # Whatever the method puts here stays with the user.


class Passes(NamedTuple):
    """The cost of one image in forward passes. A backward pass counts two, or one without
    weight gradients; `paper` is what the paper's column T charges."""

    needed: int
    paper: int
    other_macs: int = 0  # Outside the network.

    def macs(self, forward: int) -> int:
        return self.needed * forward + self.other_macs

    def paper_macs(self, forward: int) -> int:
        return self.paper * forward + self.other_macs


class Method:
    local_bn: ClassVar[bool] = False
    dual_bn: ClassVar[bool] = False
    propagates: ClassVar[bool] = False
    own_settings: ClassVar[tuple[str, ...]] = ()

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def at_backward(self, step: Step) -> Losses:
        """The backward passes of an AT user, whose gradient the step then descends."""
        f, x, y = step.f, step.x, step.y
        clean = cross_entropy(f(x, "clean", "train"), y)
        attacked = step.attack(f.fixed("adv"), x, y)
        adv = cross_entropy(f(attacked, "adv", "train"), y)
        ((clean + adv) / 2).backward()
        return {"clean": clean, "adv": adv}

    def st_backward(self, step: Step) -> Losses:
        """The same for an ST user."""
        clean = cross_entropy(step.f(step.x, "clean", "train"), step.y)
        clean.backward()
        return {"clean": clean}

    def at_passes(self) -> Passes:
        steps = self.settings.attack_steps
        return Passes(needed=2 * steps + 6, paper=3 * steps + 3)

    def st_passes(self, calibrate: bool) -> Passes:
        return Passes(needed=3, paper=3)

    def aggregation_weights(self, users: Sequence[User]) -> list[float]:
        """The weights, in any scale, of the users who train in a round."""
        return [len(user.train) for user in users]

    def unread_settings(self) -> set[str]:
        """The settings that this method does not read, whoever its users are."""
        read = {"method", *self.own_settings}
        if self.dual_bn:
            read.add("test_bn")
        if self.propagates:
            read |= {"weights", "temperature"} if self.settings.weights == "cosine" else {"weights"}
        return set(Settings.names("method")) - read

    def idle_settings(self, at_users: int, st_users: int) -> set[str]:
        """The settings that cannot change the result with these users."""
        # A single source gets all of the weight.
        mixes = at_users > 1 and st_users > 0
        return self.unread_settings() | (set() if mixes else {"weights", "temperature"})


def make_method(settings: Settings) -> Method:
    method: type[Method] = pkgutil.resolve_name(METHODS[settings.method])
    return method(settings)
