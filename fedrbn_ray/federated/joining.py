"""Unseen users join a trained federation, with its shared weights and their unlabelled images."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedrbn_ray.datasets.users import User
from fedrbn_ray.federated.initial_weights import CLEAN
from fedrbn_ray.federated.messages import Broadcast, Executor
from fedrbn_ray.federated.server import Names, Server
from fedrbn_ray.federated.spec import TrialSpec
from fedrbn_ray.federated.state import State
from fedrbn_ray.federated.tasks import JoinTask
from fedrbn_ray.models.arrays import Arrays


def join(
    spec: TrialSpec,
    users: Sequence[User],
    unseen: Sequence[User],
    state: State,
    names: Names,
    clients: Executor,
) -> State:
    """The state with local tensors for the unseen users too. Nobody else's change."""
    start, ids = _mean_user(users, state), [user.id for user in unseen]
    local = dict.fromkeys(ids, start)
    if any(name.endswith(CLEAN) for name in start):
        broadcast = Broadcast.of(spec, state.shared, state.round, names.frozen)
        estimates = dict(clients.map(broadcast, [JoinTask(u.id, u.train, start) for u in unseen]))
        local = {k: start | estimates[k] for k in ids}
    joined = replace(state, local=state.local | local)
    server = Server(spec, [*users, *unseen], names, replace(joined, round=state.round - 1))
    received = server.propagate(joined, state.sources(users), ids)
    return replace(state, local=state.local | {k: received[k] for k in ids})


def _mean_user(users: Sequence[User], state: State) -> Arrays:
    """Of those who trained, weighted by their images. Only an AT user's BN_a has seen an attack,
    and a liar's statistics may not be finite."""
    trained = [user for user in users if user.id in state.trained]
    mean = dict(state.local[trained[0].id])
    for name, array in mean.items():
        if array.dtype.kind == "f":
            is_adv = name.endswith((".adv_mean", ".adv_var"))
            givers = [user for user in trained if user.at or not is_adv] or trained
            givers = [u for u in givers if np.isfinite(state.local[u.id][name]).all()] or givers
            theirs = np.array([state.local[user.id][name] for user in givers], np.float64)
            weights = [len(user.train) for user in givers]
            mean[name] = np.asarray(np.average(theirs, 0, weights), array.dtype)
    return mean
