"""A trial's users, and the clients that play them: the first state, a round, and scores."""

import time
from collections.abc import Sequence
from functools import partial
from statistics import fmean
from typing import Literal

from fedrbn_ray.config.launch import EXAMPLES
from fedrbn_ray.datasets.users import User, stand_ins
from fedrbn_ray.federated.algorithm import run_round
from fedrbn_ray.federated.initial_weights import InitialWeights
from fedrbn_ray.federated.joining import join
from fedrbn_ray.federated.messages import Broadcast, Clients, EvalTask
from fedrbn_ray.federated.reports import Alpha, Outcome, RoundReport, Score
from fedrbn_ray.federated.server import Names, Server
from fedrbn_ray.federated.spec import TrialSpec
from fedrbn_ray.federated.state import State
from fedrbn_ray.methods.fedrbn import propagate_uniformly
from fedrbn_ray.methods.registry import mixes_as_fedrbn
from fedrbn_ray.models.dual_bn import Statistics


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
    moves = {*trains, *spec.handling.moving_buffers, *(f.bn_tensors() - f.all_parameters.keys())}
    frozen = [name for name in shared if name not in moves]
    names = Names(f.bn_layers, [name for name in trains if name not in own], frozen)
    return State(0, shared, local), names


class Federation:
    def __init__(
        self,
        spec: TrialSpec,
        users: list[User],
        clients: Clients,
        costs: tuple[int, int] = (1, 1),
        start: InitialWeights | None = None,
        unseen: Sequence[User] = (),
    ) -> None:
        """The `costs` of an ST and an AT user's image serve only to balance the clients' work."""
        self.spec, self.users, self._clients, self._start = spec, users, clients, start
        self.unseen = unseen
        self._names = initial_state(spec, users)[1]
        self._server = partial(Server, spec, users, self._names, costs=costs)
        self._targets = [user.id for user in users if not user.at]

    def initial_state(self) -> State:
        return initial_state(self.spec, self.users, self._start)[0]

    def run_round(self, state: State) -> tuple[State, RoundReport]:
        start, server = time.perf_counter(), self._server(state)
        state, updates = run_round(state, server, self._clients)
        results = [each for update in updates for each in update.users.values()]
        losses = {  # fmean sums exactly, so the users' order does not matter.
            name: fmean(each.losses[name] for each in results if name in each.losses)
            for name in sorted({name for each in results for name in each.losses})
        }
        seconds, in_epochs = time.perf_counter() - start, sum(each.seconds for each in results)
        return state, RoundReport(state.round, seconds, losses, None, in_epochs, server.logged)

    def with_unseen(self, state: State) -> State:
        """For the test alone. No round goes on from it."""
        if not self.unseen:
            return state
        return join(self.spec, self.users, self.unseen, state, self._names, self._clients)

    def evaluate(
        self, state: State, split: Literal["val", "test"], test_bn: str = "adv"
    ) -> list[Score]:
        return [outcome.score for outcome in self.outcomes(state, split, test_bn)]

    def outcomes(self, state: State, split: Literal["val", "test"], test_bn: str) -> list[Outcome]:
        """Each user's, on their own images and with their own model. Unseen users have no say in
        validation."""
        users = [*self.users, *self.unseen] if split == "test" else self.users
        method, local, sources = self.spec.method, state.local, state.sources(self.users)
        if test_bn == "adv-uniform" and method.propagates:
            targets = [user.id for user in users if not user.at]
            local = propagate_uniformly(self._names.bn_layers, local, sources, targets)
        bn: Statistics = "adv" if method.dual_bn and test_bn != "clean" and sources else "clean"
        ids = stand_ins(users, local) if split == "test" else [user.id for user in users]
        spread = (place * (len(users) - 1) // (EXAMPLES - 1) for place in range(EXAMPLES))
        shown = {ids[k] for k in spread if split == "test"}
        tasks = [EvalTask(users[k], local[k], split, bn, k in shown) for k in dict.fromkeys(ids)]
        broadcast = Broadcast.of(self.spec, state.shared, state.round, self._names.frozen)
        found = self._clients.evaluate(broadcast, tasks)
        return [found[k] if k == u else found[k]._replace(example=None) for u, k in enumerate(ids)]

    def alpha(self, state: State) -> Alpha | None:
        """The weights that gave the ST users their BN_a, if any did."""
        sources, method = state.sources(self.users), self.spec.method
        if state.alpha is None and method.propagates and mixes_as_fedrbn(method):
            server = self._server(state)  # Checkpoints of releases up to 0.4 lack them.
            server.propagate(state, sources, self._targets)
            state = server.end(state)
        return None if state.alpha is None else Alpha(self._targets, sources, state.alpha)
