"""The hooks of a method. Their defaults are federated adversarial training."""

from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, NamedTuple

from torch import Tensor
from torch.nn.functional import cross_entropy

from fedrbn_ray.config.schema import Settings
from fedrbn_ray.config.values import limit
from fedrbn_ray.methods.losses import (
    adversarial_loss,
    mart_loss,
    mixed_loss,
    trades_loss,
    trades_objective,
)
from fedrbn_ray.methods.views import ByUser, ServerRound, Step, Updates, UserInfo, UserRound
from fedrbn_ray.models.arrays import Tensors
from fedrbn_ray.utils.errors import InputError
from fedrbn_ray.utils.randomness import stream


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
    `method.beta`. An instance lasts for one round of one user, or of the server. What must last
    longer goes into `step.kept` or `server.kept`."""

    local_bn = False
    dual_bn = False
    propagates = False  # As FedRBN does.
    needs_models = False  # In `aggregate`. Otherwise only their sum travels.
    # Of `rounds` and the built-in methods' settings, those that `self.settings` should have.
    reads: ClassVar[tuple[str, ...]] = ()
    settings: Settings

    def __init_subclass__(cls) -> None:
        own = (cls.reads,) if isinstance(cls.reads, str) else cls.reads
        inherited = (name for base in cls.__bases__ for name in getattr(base, "reads", ()))
        cls.reads = tuple(dict.fromkeys([*inherited, *own]))

    # A user's side, in the order of the calls.

    def start_user_round(self, user_round: UserRound) -> None:
        """Before the user's first step, with their model loaded."""

    def at_loss(self, step: Step) -> Tensor | None:
        """What an AT user descends. None, if the hook has run its backward passes itself."""
        if (kind := self.settings.at_loss) == "mixed":
            return mixed_loss(step, self.attack)
        if kind == "adversarial":
            return adversarial_loss(step, self.attack, self.dual_bn)
        loss = trades_loss if kind == "trades" else mart_loss
        return loss(step, self.attack, self.settings.at_beta)

    def st_loss(self, step: Step) -> Tensor | None:
        """The same for an ST user."""
        clean = cross_entropy(step.f(step.x, "clean"), step.y)
        step.log(clean=clean)
        return clean

    def attack(self, step: Step) -> Tensor:
        """The adversarial images to train on. Evaluation never uses this."""
        if not callable(objective := self.attack_objective(step)):
            raise InputError("attack_objective must return a function of the logits")
        return step._pgd(step.f.fixed("adv"), step.x, step.y, objective)

    def attack_objective(self, step: Step) -> Callable[[Tensor], Tensor]:
        """What that attack maximises: a function from the attacked images' logits to a number."""
        if self.settings.at_loss == "trades":
            return trades_objective(step)
        return lambda logits: cross_entropy(logits, step.y, reduction="sum")

    def before_step(self, step: Step) -> None:
        """Between the backward pass and the optimiser, to change `step.f.parameters[name].grad`."""

    def end_user_round(self, user_round: UserRound) -> Mapping[str, Tensor] | None:
        """After the user's last step. What it returns reaches `updates.extras`."""
        return None

    # The server's side, in the order of the calls.

    def select_users(self, server: ServerRound) -> Sequence[UserInfo]:
        """Who trains in this round."""
        return [server.users[k] for k in drawn(self.settings, len(server.users), server.round)]

    def aggregation_weights(self, users: Sequence[UserInfo]) -> Sequence[float]:
        """The weights, in any scale, of the users who are about to train."""
        return [1 if self.settings.aggregation == "uniform" else user.images for user in users]

    def broadcast_extras(self, server: ServerRound) -> Mapping[str, Tensor]:
        """Tensors for all of them, which reach `step.extras`."""
        return {}

    def user_extras(self, server: ServerRound, user: UserInfo) -> Mapping[str, Tensor]:
        """The same for one user."""
        return {}

    def aggregate(self, server: ServerRound, updates: Updates) -> Tensors:
        """One set of shared tensors from the users' updates."""
        return updates.mean

    def server_update(self, server: ServerRound, aggregated: Tensors) -> Tensors:
        """The next shared tensors, from these and the last ones in `server.shared`."""
        return aggregated

    def propagate(self, server: ServerRound, sources: ByUser, targets: ByUser) -> ByUser:
        """New values for users' local tensors, by id. `sources` has those of the AT users who have
        trained, and `targets` those of the ST users."""
        return {}

    def stays_local(self, name: str) -> bool:
        """Whether each user keeps this parameter or buffer, besides the BN of `local_bn`."""
        return False

    # The paper's methods alone have these. Any other is counted, and taken to need all it reads.

    def _passes(self, at: bool, calibrate: bool) -> Passes:
        steps, kind = self.settings.attack_steps, self.settings.at_loss
        trained = 3 if kind == "adversarial" else 6
        looks = kind == "trades" or (kind == "adversarial" and self.dual_bn)  # A pass without loss.
        return Passes(2 * steps + trained + looks, 3 * steps + 3 + looks) if at else Passes(3, 3)

    def _ignored(self, at_users: int, st_users: int) -> set[str]:
        """Those of `reads` that cannot change the result with these users."""
        return set()


def drawn(settings: Settings, users: int, round_: int) -> list[int]:
    """The users who train in a round, unless the method chooses them."""
    order = stream(settings.seed, "users", round_).permutation(users)
    return sorted(order[: limit(settings.users_per_round, users)].tolist())
