"""The hooks of a method. Their defaults are federated adversarial training."""

from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, NamedTuple, cast

from torch import Tensor
from torch.nn.functional import cross_entropy

from fedrbn_ray.attacks.objectives import CrossEntropy
from fedrbn_ray.config.schema import Settings
from fedrbn_ray.config.values import limit
from fedrbn_ray.methods.aggregators import RULES
from fedrbn_ray.methods.losses import (
    adversarial_loss,
    mart_loss,
    mixed_loss,
    trades_loss,
    trades_objective,
)
from fedrbn_ray.methods.robust_aggregation import robust_aggregate
from fedrbn_ray.methods.views import ByUser, ServerRound, Step, Updates, UserInfo, UserRound
from fedrbn_ray.models.arrays import Tensors
from fedrbn_ray.utils.errors import InputError
from fedrbn_ray.utils.plugins import load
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
    """The base class of every method. With no hook overridden, it is FATAvg.

    An annotated attribute with a default, such as `beta: float = 6`, becomes the setting
    `method.beta`. An instance lasts for one round of one user, or of the server. Whatever must last
    longer goes into `step.kept` or `server.kept`.
    """

    local_bn = False
    """Whether every user keeps their own BN layers, which are then never averaged."""
    dual_bn = False
    """Whether BN layers have two sets of statistics: clean (BN_c) and adversarial (BN_a)."""
    propagates = False
    """Whether ST users receive BN_a as in FedRBN. This needs `local_bn` and `dual_bn`."""
    needs_models = False
    """Whether `aggregate` gets each user's model. Otherwise only one sum leaves each actor."""
    reads: ClassVar[tuple[str, ...]] = ()
    """The settings that the method reads, among `rounds` and those of the built-in methods, as in
    `("lambda", "rounds")`. A subclass also reads what its bases read.
    """
    settings: Settings
    """The run's settings, as attributes. λ is spelt `lambda_`."""

    def __init_subclass__(cls) -> None:
        own = (cls.reads,) if isinstance(cls.reads, str) else cls.reads
        inherited = (name for base in cls.__bases__ for name in getattr(base, "reads", ()))
        cls.reads = tuple(dict.fromkeys([*inherited, *own]))

    # A user's side, in the order of the calls.

    def start_user_round(self, user_round: UserRound) -> None:
        """Called before the user's first step, with their model loaded. It may set
        `user_round.epochs`.
        """

    def at_loss(self, step: Step) -> Tensor | None:
        """Returns the loss that an AT user minimises on this batch, or `None` if the hook has
        called `backward` itself. The default is the loss that `--at-loss` names.
        """
        if (kind := self.settings.at_loss) == "mixed":
            return mixed_loss(step, self.attack)
        if kind == "adversarial":
            return adversarial_loss(step, self.attack, self.dual_bn)
        loss = trades_loss if kind == "trades" else mart_loss
        return loss(step, self.attack, self.settings.at_beta)

    def st_loss(self, step: Step) -> Tensor | None:
        """Returns the loss that an ST user minimises on this batch, or `None` if the hook has
        called `backward` itself. The default is the cross-entropy on the clean images.
        """
        clean = cross_entropy(step.f(step.x, "clean"), step.y)
        step.log(clean=clean)
        return clean

    def attack(self, step: Step) -> Tensor:
        """Returns the adversarial images that `at_loss` trains on. The default is PGD against BN_a.
        Evaluation never uses this hook, so it cannot weaken the test.
        """
        if not callable(objective := self.attack_objective(step)):
            raise InputError("attack_objective must return a function of the logits")
        return step._pgd(step.f.fixed("adv"), step.x, step.y, objective)

    def attack_objective(self, step: Step) -> Callable[[Tensor], Tensor]:
        """Returns what that PGD maximises: a function from the attacked images' logits to a number.
        The default is the objective that goes with `--at-loss`.
        """
        if self.settings.at_loss == "trades":
            return trades_objective(step)
        return CrossEntropy(step.y)

    def before_step(self, step: Step) -> None:
        """Called between the backward pass and the optimiser's step. It may change each
        `step.f.parameters[name].grad`, before momentum and weight decay are applied.
        """

    def end_user_round(self, user_round: UserRound) -> Mapping[str, Tensor] | None:
        """Called after the user's last step. Any tensors that it returns reach the server, as
        `updates.extras`.
        """
        return None

    # The server's side, in the order of the calls.

    def select_users(self, server: ServerRound) -> Sequence[UserInfo]:
        """Returns those of `server.users` who train in this round. The default draws
        `--users-per-round` of them at random; a hook of your own sets that flag aside.
        """
        return [server.users[k] for k in drawn(self.settings, len(server.users), server.round)]

    def aggregation_weights(self, users: Sequence[UserInfo]) -> Sequence[float]:
        """Returns a weight, in any scale, for each user who is about to train. The default follows
        `--aggregation`. Weights that need the server's state belong in `aggregate`.
        """
        return [1 if self.settings.aggregation == "uniform" else user.images for user in users]

    def broadcast_extras(self, server: ServerRound) -> Mapping[str, Tensor]:
        """Returns tensors that every selected user gets, as `step.extras`. The default is none."""
        return {}

    def user_extras(self, server: ServerRound, user: UserInfo) -> Mapping[str, Tensor]:
        """Returns tensors that only this user gets, also as `step.extras`. The default is none."""
        return {}

    def aggregate(self, server: ServerRound, updates: Updates) -> Tensors:
        """Combines the users' updates, and returns every shared tensor. The default is what
        `--aggregator` names, which is their weighted mean, `updates.mean`, unless given.
        """
        if (name := self.settings.aggregator) in RULES:
            return robust_aggregate(self.settings, server, updates)
        return updates.mean if name == "mean" else cast(Tensors, load(name)(server, updates))

    def server_update(self, server: ServerRound, aggregated: Tensors) -> Tensors:
        """Returns every shared tensor for the next round, given the aggregate and the previous
        values in `server.shared`. The default is the aggregate itself.
        """
        return aggregated

    def propagate(self, server: ServerRound, sources: ByUser, targets: ByUser) -> ByUser:
        """Returns new values for users' local tensors, as `{id: {name: tensor}}`. The default
        changes nothing.

        `sources` holds the local tensors of the AT users who have trained, by id, and `targets`
        those of all ST users. Either may be empty.
        """
        return {}

    def stays_local(self, name: str) -> bool:
        """Returns whether each user keeps this parameter or buffer for themselves, besides the BN
        layers of `local_bn`. The answer holds for the whole run, and the default is no.
        """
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
