"""A trial's first state, its rounds, and the choice of a round on validation data."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Literal, NamedTuple

from fedrbn_ray.config.launch import EXAMPLES
from fedrbn_ray.datasets.users import User, stand_ins
from fedrbn_ray.federated.algorithm import run_round
from fedrbn_ray.federated.initial_weights import InitialWeights
from fedrbn_ray.federated.joining import join
from fedrbn_ray.federated.malicious import PoisonedRound
from fedrbn_ray.federated.messages import Broadcast, Executor, Update, by_user
from fedrbn_ray.federated.reports import (
    DESTROYED,
    Alpha,
    Outcome,
    RoundReport,
    Score,
    mean_metrics,
    mean_score,
)
from fedrbn_ray.federated.server import Names, Server
from fedrbn_ray.federated.spec import TrialSpec
from fedrbn_ray.federated.state import State
from fedrbn_ray.federated.tasks import EvalTask
from fedrbn_ray.methods.fedrbn import propagate_uniformly
from fedrbn_ray.methods.registry import mixes_as_fedrbn
from fedrbn_ray.models.dual_bn import Statistics
from fedrbn_ray.utils.errors import DivergedError


def initial_state(
    spec: TrialSpec, users: Sequence[User], start: InitialWeights | None = None
) -> tuple[State, Names]:
    f, method = spec.network(), spec.method
    tensors, trains = f.tensors(), f.parameters.keys()
    own = {n for n, t in tensors.items() if method.stays_local(n) or not t.is_floating_point()}
    own |= f.bn_tensors() if method.local_bn else set()
    shared = f.read(name for name in tensors if name not in own)
    local = dict.fromkeys((user.id for user in users), f.read(n for n in tensors if n in own))
    if start:
        shared, local = start.shared(shared), start.local(local, users)
    # Masks and tables must stay exact, which a sum in fixed point would not leave them.
    moves = {*trains, *spec.quirks.moving_buffers, *(f.bn_tensors() - f.all_parameters.keys())}
    frozen = [name for name in shared if name not in moves]
    names = Names(f.bn_layers, [name for name in trains if name not in own], frozen)
    return State(0, shared, local), names


class Checkpoint(NamedTuple):
    """All that a trial needs in order to go on. It does not depend on when the trial will end."""

    last: State
    last_val: Score | None = None
    # Of the regular validations only. A longer run would not validate this one's last round.
    best: State | None = None
    best_val: Score | None = None

    def with_last_if_better(self) -> "Checkpoint":
        if self.last_val and (not self.best_val or fmean(self.last_val) > fmean(self.best_val)):
            return self._replace(best=self.last.model(), best_val=self.last_val)
        return self


class Trainer:
    """A trial's rounds and validations, from its checkpoint on."""

    def __init__(
        self,
        spec: TrialSpec,
        users: list[User],
        clients: Executor,
        costs: tuple[int, int] = (1, 1),
        start: InitialWeights | None = None,
        unseen: Sequence[User] = (),
        checkpoint: Checkpoint | None = None,
    ) -> None:
        """The `costs` of an ST and an AT user's image serve only to balance the clients' work."""
        self.spec, self.users, self._clients, self._start = spec, users, clients, start
        self.unseen = unseen
        state, self._names = initial_state(spec, users, None if checkpoint else start)
        self.checkpoint = checkpoint or Checkpoint(state)
        self._server = partial(Server, spec, users, self._names, costs=costs)
        self._targets = [user.id for user in users if not user.at]

    @property
    def last(self) -> State:
        return self.checkpoint.last

    @property
    def chosen(self) -> State:
        return self.checkpoint.with_last_if_better().best or self.last.model()

    @property
    def finished(self) -> bool:
        return self.last.round >= self.spec.settings.rounds

    def step(self) -> RoundReport:
        state, report = self.run_round(self.last)
        every, val = self.spec.settings.eval_every, None
        regular = every and state.round % every == 0
        if regular or (every and state.round == self.spec.settings.rounds):
            outcomes = self.outcomes(state.model(), "val", "adv")
            val = mean_score(outcomes)
            report = replace(report, val_metrics=mean_metrics(outcomes, "val_"))
        counts = state.round >= self.spec.settings.first_tested
        self.checkpoint = self.checkpoint._replace(last=state, last_val=val if counts else None)
        if regular:
            self.checkpoint = self.checkpoint.with_last_if_better()
        return replace(report, val=val)

    def final_states(self) -> tuple[State, State]:
        """The last round and the chosen one, once the unseen users have joined."""
        last, chosen = self.with_unseen(self.last), self.chosen
        if chosen.round == last.round and not last.average:
            return last, last.model()
        return last, self.with_unseen(chosen)

    def initial_state(self) -> State:
        return initial_state(self.spec, self.users, self._start)[0]

    def run_round(self, state: State) -> tuple[State, RoundReport]:
        start, server = time.perf_counter(), self._server(state)
        if self.spec.settings.poisons(state.round + 1):
            state, updates = self._poisoned_round(state, server)
        else:
            state, updates = run_round(state, server, self._clients)
        results = by_user(updates).items()
        malicious = {user.id for user in self.users if user.malicious}
        honest = [each.losses for k, each in results if k not in malicious]
        losses = {  # fmean sums exactly, so the users' order does not matter.
            name: fmean(each[name] for each in honest if name in each)
            for name in sorted({name for each in honest for name in each})
        }
        seconds, in_epochs = time.perf_counter() - start, sum(each.seconds for _, each in results)
        return state, RoundReport(state.round, seconds, losses, None, in_epochs, server.logged)

    def _poisoned_round(self, state: State, server: Server) -> tuple[State, list[Update]]:
        """A model that the attack destroys is a result, and no failure."""
        clients = PoisonedRound(self._clients, self._names.parameters, server.logged)
        if not state.destroyed:
            with suppress(DivergedError):
                return run_round(state, server, clients)
        server.logged[DESTROYED] = 1
        return state.as_destroyed(), []

    def with_unseen(self, state: State) -> State:
        """For the test alone. No round goes on from it."""
        if not self.unseen:
            return state
        return join(self.spec, self.users, self.unseen, state, self._names, self._clients)

    def outcomes(self, state: State, split: Literal["val", "test"], test_bn: str) -> list[Outcome]:
        """Each user's, on their own images and with their own model. Unseen and malicious users
        have no say in validation."""
        users = [*self.users, *self.unseen] if split == "test" else self.users
        method, local, sources = self.spec.method, state.local, state.sources(self.users)
        if test_bn == "adv-uniform" and method.propagates:
            targets = [user.id for user in users if not user.at]
            local = propagate_uniformly(self._names.bn_layers, local, sources, targets)
        bn: Statistics = "adv" if method.dual_bn and test_bn != "clean" and sources else "clean"
        honest = [user.id for user in users if not user.malicious]
        asked = range(len(users)) if split == "test" else honest
        ids = stand_ins(users, local) if split == "test" else honest
        spread = (place * (len(honest) - 1) // (EXAMPLES - 1) for place in range(EXAMPLES))
        shown = {ids[honest[k]] for k in spread if split == "test"}
        tasks = [
            EvalTask(k, getattr(users[k], split), local[k], bn, split, k in shown)
            for k in dict.fromkeys(ids)
        ]
        broadcast = Broadcast.of(self.spec, state.shared, state.round, self._names.frozen)
        found = dict(self._clients.map(broadcast, tasks))
        pairs = zip(asked, ids, strict=True)
        return [found[k] if k == u else found[k]._replace(example=None) for u, k in pairs]

    def alpha(self, state: State) -> Alpha | None:
        """The weights that gave the ST users their BN_a, if any did."""
        sources, method = state.sources(self.users), self.spec.method
        if state.alpha is None and method.propagates and mixes_as_fedrbn(method):
            server = self._server(state)  # A checkpoint need not hold them.
            server.propagate(state, sources, self._targets)
            state = server.end(state)
        return None if state.alpha is None else Alpha(self._targets, sources, state.alpha)
