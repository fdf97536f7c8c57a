"""The hooks of a method. Their defaults are federated adversarial training."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from torch import Tensor
from torch.nn.functional import cross_entropy

from fedrbn_ray._attacks.pgd import PGD
from fedrbn_ray._models.network import Network
from fedrbn_ray._settings.schema import Settings

Losses = dict[str, Tensor]


@dataclass(frozen=True)
class UserInfo:
    """What the server knows of a user."""

    id: int
    domain: str
    at: bool
    images: int  # For training.
    losses: Mapping[str, float]  # The means of what they logged when they last trained.


@dataclass(frozen=True)
class Step:
    """One mini-batch of one user."""

    f: Network
    x: Tensor
    y: Tensor
    round: int  # From 1.
    user: UserInfo
    class_counts: Tensor  # Of the user's training images.
    calibrate: bool  # An AT user has trained, and any warm-up is over.
    received: Mapping[str, Tensor]  # The shared tensors, as the round began.
    kept: dict[str, Tensor]  # Whatever the method puts here stays with the user.
    _pgd: PGD
    _losses: Losses = field(default_factory=dict)

    def log(self, **losses: Tensor) -> None:
        """Each is a mean over the batch, and becomes the column `<name>_loss` of rounds.csv."""
        self._losses.update((name, loss.detach().reshape(())) for name, loss in losses.items())


class Passes(NamedTuple):
    """The cost of one image in forward passes. A backward pass counts two, or one without
    weight gradients; `paper` is what the paper's column T charges."""

    needed: float
    paper: float
    other_macs: int = 0  # Outside the network.

    def macs(self, forward: int) -> int:
        return round(self.needed * forward) + self.other_macs

    def paper_macs(self, forward: int) -> int:
        return round(self.paper * forward) + self.other_macs


class Method:
    """An annotated attribute with a default, such as `beta: float = 6`, is the setting
    `method.beta`. An instance lasts for one user's round, and `step.kept` for longer."""

    local_bn = False
    dual_bn = False
    propagates = False
    # Of `rounds` and the built-in methods' settings, those that `self.settings` should have.
    reads: ClassVar[tuple[str, ...]] = ()
    settings: Settings

    def __init_subclass__(cls) -> None:
        own = (cls.reads,) if isinstance(cls.reads, str) else cls.reads
        inherited = (name for base in cls.__bases__ for name in getattr(base, "reads", ()))
        cls.reads = tuple(dict.fromkeys([*inherited, *own]))

    def at_loss(self, step: Step) -> Tensor | None:
        """What an AT user descends. None, if the hook has run its backward passes itself."""
        clean = cross_entropy(step.f(step.x, "clean"), step.y)
        adv = cross_entropy(step.f(self.attack(step), "adv"), step.y)
        step.log(clean=clean, adv=adv)
        return (clean + adv) / 2

    def st_loss(self, step: Step) -> Tensor | None:
        """The same for an ST user."""
        clean = cross_entropy(step.f(step.x, "clean"), step.y)
        step.log(clean=clean)
        return clean

    def attack(self, step: Step) -> Tensor:
        """The adversarial images to train on. Evaluation never uses this."""
        if not callable(objective := self.attack_objective(step)):
            raise TypeError("attack_objective must return a function of the logits")
        return step._pgd(step.f.fixed("adv"), step.x, step.y, objective)

    def attack_objective(self, step: Step) -> Callable[[Tensor], Tensor]:
        """What that attack maximises: a function from the attacked images' logits to a number."""
        return lambda logits: cross_entropy(logits, step.y, reduction="sum")

    def aggregation_weights(self, users: Sequence[UserInfo]) -> Sequence[float]:
        """The weights, in any scale, of the users who are about to train."""
        return [user.images for user in users]

    def stays_local(self, name: str) -> bool:
        """Whether each user keeps this parameter or buffer, besides the BN of `local_bn`."""
        return False

    # The paper's methods alone have these. Any other is counted, and taken to need all it reads.

    def _passes(self, at: bool, calibrate: bool) -> Passes:
        steps = self.settings.attack_steps
        return Passes(needed=2 * steps + 6, paper=3 * steps + 3) if at else Passes(3, 3)

    def _idle(self, at_users: int, st_users: int) -> set[str]:
        """Those of `reads` that cannot change the result with these users."""
        return set()


def backward(method: Method, step: Step) -> Losses:
    """Leaves the step's gradient in the network, and returns the losses that were logged."""
    loss = method.at_loss(step) if step.user.at else method.st_loss(step)
    if loss is not None:
        if not (isinstance(loss, Tensor) and loss.numel() == 1):
            role = "at" if step.user.at else "st"
            raise TypeError(f"{role}_loss must return a tensor of one number, such as a mean")
        loss.backward()
        if not step._losses:
            step.log(**{"at" if step.user.at else "st": loss})
    return step._losses
