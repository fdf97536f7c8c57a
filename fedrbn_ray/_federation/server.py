"""The server's side of a round: the paper's Algorithm 1."""

import math
import reprlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Literal, NamedTuple

from fedrbn_ray._data.users import User
from fedrbn_ray._errors import InputError
from fedrbn_ray._federation.exact_sum import weighted_mean
from fedrbn_ray._federation.messages import Broadcast, Clients, EvalTask, TrainTask
from fedrbn_ray._federation.propagation import mixing_weights, propagate
from fedrbn_ray._federation.recipe import Recipe
from fedrbn_ray._methods.base import Method, UserInfo
from fedrbn_ray._models.dual_bn import Statistics, bn_layers
from fedrbn_ray._models.network import Arrays, Network
from fedrbn_ray._random import seed_globals, stream
from fedrbn_ray._records import Alpha, Score
from fedrbn_ray._settings.schema import Settings
from fedrbn_ray._settings.values import limit


@dataclass(frozen=True)
class State:
    """All that lasts from round to round. Never changed in place, so an old one can be kept."""

    round: int
    shared: Arrays
    local: dict[int, Arrays]
    kept: dict[int, Arrays]  # What the method keeps for a user, beside their model.
    trained: frozenset[int]
    losses: dict[int, dict[str, float]] = field(default_factory=dict)  # Of each user's last round.


class Trained(NamedTuple):
    losses: dict[str, float]  # Each loss's mean over the users who have it.
    epoch_seconds: float  # Summed over the users.


def drawn(settings: Settings, users: int, round_: int) -> list[int]:
    """The users who train in a round."""
    order = stream(settings.seed, "users", round_).permutation(users)
    return sorted(order[: limit(settings.users_per_round, users)].tolist())


def user_info(user: User, losses: dict[str, float]) -> UserInfo:
    return UserInfo(user.id, user.domain, user.at, len(user.train), losses)


def local_names(method: Method, f: Network) -> set[str]:
    """The tensors that each user keeps."""
    tensors = f.tensors()
    own = {
        name
        for name in tensors
        if method.stays_local(name) or not tensors[name].is_floating_point()
    }
    return own | f.bn_tensors() if method.local_bn else own


def normalised_weights(method: Method, users: Sequence[UserInfo]) -> list[float]:
    weights = [float(weight) for weight in method.aggregation_weights(users)]
    if len(weights) != len(users) or not (0 < sum(weights) < math.inf and min(weights) >= 0):
        raise InputError(
            f"aggregation_weights must give each of the {len(users)} users a finite weight of 0 "
            f"or more, and not all of them 0, but gave {reprlib.repr(weights)}"
        )
    total = math.fsum(weights)
    return [weight / total for weight in weights]


class Server:
    def __init__(
        self,
        recipe: Recipe,
        users: Sequence[User],
        clients: Clients,
        image_costs: tuple[int, int] = (1, 1),
    ) -> None:
        """The `image_costs` of an ST and an AT user serve only to balance the clients' work."""
        self.recipe = recipe
        self.users = users
        self._settings = recipe.settings
        self._method = recipe.method
        self._clients = clients
        self._bn_layers = list(bn_layers(recipe.architecture()))
        self._image_costs = image_costs
        self._temperature = (
            self._settings.temperature if self._settings.weights == "cosine" else None
        )

    def initial_state(self) -> State:
        f = self.recipe.network()
        tensors, own = f.tensors(), local_names(self._method, f)
        shared = f.read(name for name in tensors if name not in own)
        local = f.read(name for name in tensors if name in own)
        return State(0, shared, {user.id: local for user in self.users}, {}, frozenset())

    def run_round(self, state: State) -> tuple[State, Trained]:
        round_ = state.round + 1
        users = [self.users[k] for k in drawn(self._settings, len(self.users), round_)]
        warmup = self._settings.warmup_rounds if "warmup_rounds" in self._method.reads else 0
        calibrate = round_ > warmup and bool(self.sources(state))
        infos = [user_info(user, dict(state.losses.get(user.id, {}))) for user in users]
        seed_globals(self._settings.seed, "aggregation", round_)
        # A new instance, since no checkpoint would hold what the last one remembered.
        weights = normalised_weights(self.recipe.method, infos)
        tasks = [
            TrainTask(
                user,
                info,
                state.local[user.id],
                state.kept.get(user.id, {}),
                weight,
                calibrate,
                cost=len(user.train) * self._image_costs[user.at],
            )
            for user, info, weight in zip(users, infos, weights, strict=True)
        ]
        updates = self._clients.train(Broadcast(self.recipe, state.shared, round_), tasks)
        if sorted(k for update in updates for k in update.local) != sorted(u.id for u in users):
            raise RuntimeError("the clients' sums do not hold each of the round's users once")

        shared = weighted_mean(state.shared, (update.partial_sum for update in updates))
        local = state.local | {k: own for update in updates for k, own in update.local.items()}
        kept = state.kept | {k: own for update in updates for k, own in update.kept.items()}
        losses = {k: own for update in updates for k, own in update.losses.items()}
        trained = state.trained | {user.id for user in users}
        state = State(round_, shared, local, kept, trained, state.losses | losses)
        seconds = sum(update.epoch_seconds for update in updates)
        # Once here serves both the evaluation and the round that come next.
        return self._propagate(state, self._temperature), Trained(
            _mean_losses(losses.values()), seconds
        )

    def evaluate(
        self, state: State, split: Literal["val", "test"], test_bn: str = "adv"
    ) -> list[Score]:
        """Each user's score, on their own images and with their own model."""
        if test_bn == "adv-uniform":
            state = self._propagate(state, temperature=None)
        adv = self._method.dual_bn and test_bn != "clean" and self.sources(state)
        bn: Statistics = "adv" if adv else "clean"
        tasks = [EvalTask(user, state.local[user.id], split, bn) for user in self.users]
        scores = self._clients.evaluate(Broadcast(self.recipe, state.shared, state.round), tasks)
        return [scores[user.id] for user in self.users]

    def sources(self, state: State) -> list[User]:
        """The AT users whose BN_a has seen an attack."""
        return [user for user in self.users if user.at and user.id in state.trained]

    def alpha(self, state: State) -> Alpha | None:
        """The weights that gave the ST users their BN_a, if any did."""
        targets, sources = self._exchange(state)
        if not targets:
            return None
        states = list(targets.values()), list(sources.values())
        weights = mixing_weights(*states, self._bn_layers, self._temperature)
        return Alpha(list(targets), list(sources), weights.numpy())

    def _exchange(self, state: State) -> tuple[dict[int, Arrays], dict[int, Arrays]]:
        """The BN of the users who receive statistics, and of those who give them."""
        sources = {user.id: state.local[user.id] for user in self.sources(state)}
        if not (self._method.propagates and sources):
            return {}, {}
        return {user.id: state.local[user.id] for user in self.users if not user.at}, sources

    def _propagate(self, state: State, temperature: float | None) -> State:
        targets, sources = self._exchange(state)
        if not targets:
            return state
        states = list(targets.values()), list(sources.values())
        received = propagate(*states, self._bn_layers, temperature)
        return replace(state, local=state.local | dict(zip(targets, received, strict=True)))


def _mean_losses(by_user: Collection[dict[str, float]]) -> dict[str, float]:
    names = sorted({name for losses in by_user for name in losses})
    # fmean sums exactly, so the users' order does not matter.
    return {name: fmean(losses[name] for losses in by_user if name in losses) for name in names}
