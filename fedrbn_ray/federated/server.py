"""The server in one round: it calls the method's hooks, and checks what they return."""

import math
import reprlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from torch import Tensor

from fedrbn_ray.config.schema import Settings
from fedrbn_ray.datasets.users import User
from fedrbn_ray.federated.exact_sum import can_sum, weighted_mean
from fedrbn_ray.federated.messages import Broadcast, TrainTask, Update, by_user
from fedrbn_ray.federated.reports import BROKEN
from fedrbn_ray.federated.server_optimizer import server_step, with_average
from fedrbn_ray.federated.spec import TrialSpec
from fedrbn_ray.federated.state import State
from fedrbn_ray.methods.fedrbn import Propagation, transferred, with_rows
from fedrbn_ray.methods.registry import overrides, show_mixing_settings
from fedrbn_ray.methods.views import ServerRound, Updates, UserInfo
from fedrbn_ray.models.arrays import Arrays, to_arrays, to_tensors
from fedrbn_ray.utils.errors import DivergedError, InputError
from fedrbn_ray.utils.process_state import seed_globals
from fedrbn_ray.utils.text import listed


class Names(NamedTuple):
    bn_layers: list[str]
    parameters: list[str]  # Those that train, and are shared.
    frozen: list[str]  # The shared parameters and buffers that training should leave alone.


class Server:
    def __init__(
        self,
        spec: TrialSpec,
        users: Sequence[User],
        names: Names,
        previous: State,
        costs: tuple[int, int] = (1, 1),
    ) -> None:
        self.users, self._spec, self._names, self._costs = users, spec, names, costs
        self.logged: dict[str, float] = {}
        self._round, self._kept = previous.round + 1, to_tensors(previous.server_kept)
        self._alphas: list[Tensor] = []
        seed_globals(spec.settings.seed, "aggregation", self._round)
        # A new instance, since no checkpoint would hold what the last one remembered.
        self.method = spec.method
        warms_up, has_sources = "warmup_rounds" in self.method.reads, previous.sources(users)
        warm = self._round > (spec.settings.warmup_rounds if warms_up else 0)
        self._calibrate = warm and bool(has_sources)
        # A warm-up lasts until the method could calibrate, if it ever can.
        self._counts = self._calibrate or not warms_up or (warm and not any(u.at for u in users))

    def select_users(self, state: State) -> list[UserInfo]:
        server = self.view(state)
        chosen = self.method.select_users(server)
        chosen = list(chosen) if isinstance(chosen, Iterable) else [chosen]
        ids = [user.id if isinstance(user, UserInfo) else -1 for user in chosen]
        if not (ids and len(set(ids)) == len(ids) and set(ids) <= {u.id for u in self.users}):
            raise InputError(
                "select_users must return one or more of server.users, each of them once, but "
                f"returned {reprlib.repr(chosen if -1 in ids else ids)}"
            )
        return sorted(chosen, key=lambda user: user.id)

    def aggregation_weights(self, users: Sequence[UserInfo]) -> list[float]:
        weights = [float(weight) for weight in self.method.aggregation_weights(users)]
        if len(weights) != len(users) or not (0 < sum(weights) < math.inf and min(weights) >= 0):
            raise InputError(
                f"aggregation_weights must give each of the {len(users)} users a finite weight of "
                f"0 or more, and not all of them 0, but gave {reprlib.repr(weights)}"
            )
        total = math.fsum(weights)
        return [weight / total for weight in weights]

    def broadcast(self, state: State) -> Broadcast:
        tensors = self.method.broadcast_extras(self.view(state))
        extras = to_arrays(tensors, "the result of broadcast_extras")
        whole = Broadcast.of(self._spec, state.shared, self._round, self._names.frozen)
        return replace(whole, extras=extras)

    def tasks(self, state: State, users: list[UserInfo], weights: list[float]) -> list[TrainTask]:
        server, by_id = self.view(state), {user.id: user for user in self.users}
        tasks = []
        for user, weight in zip(users, weights, strict=True):
            own = by_id[user.id], user, state.local[user.id], state.kept.get(user.id, {})
            extras = to_arrays(self.method.user_extras(server, user), "the result of user_extras")
            # Roughly, since it only balances the clients' work.
            budget = user.attack_steps / self._spec.settings.attack_steps
            cost = user.images * (self._costs[0] + (self._costs[1] - self._costs[0]) * budget)
            tasks.append(TrainTask(*own, weight, self._calibrate, cost, extras))
        return tasks

    def receive(self, state: State, users: Sequence[UserInfo], updates: Sequence[Update]) -> State:
        """The state with all that the users keep for themselves."""
        if sorted(k for update in updates for k in update.users) != [user.id for user in users]:
            raise RuntimeError("the clients' sums do not hold each of the round's users once")
        # The local back end's clients have drawn from this process's generators.
        seed_globals(self._spec.settings.seed, "server", self._round)
        results = by_user(updates)
        work = sum((each.work for each in results.values()), state.work + Counter(rounds=1))
        return replace(
            state,
            round=self._round,
            local=state.local | {k: each.local for k, each in results.items()},
            kept=state.kept | {k: each.kept for k, each in results.items()},
            losses=state.losses | {k: each.losses for k, each in results.items()},
            trained=state.trained.union(results),
            work=work if self._counts else state.work,
        )

    def aggregate(
        self, state: State, users: list[UserInfo], weights: list[float], updates: list[Update]
    ) -> Arrays:
        results = by_user(updates).values()
        models = [each.model for each in results] if self._spec.needs_models else None
        if models and (unsummed := [each.model for each in results if not each.summed]):
            if broken := sum(not can_sum(state.shared, model) for model in unsummed):
                self.logged[BROKEN] = broken
            mean = _mean_of_models(models, weights)
        else:
            mean = _mean(state.shared, updates)
            if self._spec.settings.aggregator == "mean" and not overrides(self.method, "aggregate"):
                return mean
        server, extras = self.view(state), [to_tensors(each.extras) for each in results]
        users = [server.users[user.id] for user in users]  # With this round's losses.
        shown = Updates(users, weights, to_tensors(mean), extras, models)
        return self._shared("aggregate", self.method.aggregate(server, shown), state)

    def update(self, state: State, aggregated: Arrays) -> Arrays:
        if not overrides(self.method, "server_update"):
            return aggregated
        shared = self.method.server_update(self.view(state), to_tensors(aggregated))
        return self._shared("server_update", shared, state)

    def optimize(self, state: State, aggregated: Arrays) -> State:
        """Running statistics are no parameters, and stay as they were aggregated."""
        if (settings := self._spec.settings).server_optimizer == "none":
            return replace(state, shared=aggregated)
        before = {name: state.shared[name] for name in self._names.parameters}
        after, moments = server_step(settings, before, aggregated, state.moments)
        return replace(state, shared=aggregated | after, moments=moments)

    def _shared(self, hook: str, tensors: object, state: State) -> Arrays:
        """A frozen parameter that the hook has at most rounded stays the very same array."""
        shared = _checked(hook, tensors, state.shared)
        for name in self._names.frozen:
            old = state.shared[name]
            if np.allclose(shared[name], old, rtol=4 * float(np.finfo(old.dtype).eps), atol=0):
                shared[name] = old
        return shared

    def propagate(self, state: State, sources: list[int], targets: list[int]) -> dict[int, Arrays]:
        if state.destroyed:
            return state.local
        show_mixing_settings(self.method, self._spec.settings)
        as_fedrbn = getattr(self.method.propagate, "__func__", None) is Propagation.propagate
        if as_fedrbn or not overrides(self.method, "propagate"):
            return self._propagate_at_once(state, sources, targets)
        server = self.view(state)
        shown = ({k: server.local(k) for k in ids} for ids in (sources, targets))
        changed = self.method.propagate(server, *shown)
        if not (isinstance(changed, Mapping) and changed.keys() <= state.local.keys()):
            raise InputError("propagate must return a dict from users' ids to dicts of tensors")
        if self._alphas and self._alphas[0].shape != (len(targets), len(sources)):
            raise InputError("log_alpha needs a row for each target and a column for each source")
        return state.local | {
            k: _checked("propagate", changed[k], state.local[k], whole=False)
            for k in state.local.keys() & changed.keys()
        }

    def _propagate_at_once(
        self, state: State, sources: list[int], targets: list[int]
    ) -> dict[int, Arrays]:
        """The default hooks' result, without copying and checking each of thousands of users."""
        if not isinstance(self.method, Propagation):
            return state.local
        users = ({k: state.local[k] for k in ids} for ids in (sources, targets))
        rows = transferred(self.method, self.view(state), *users)
        for name in (name for name in rows if not np.isfinite(rows[name].numpy(force=True)).all()):
            raise DivergedError(f"propagate returned a {name} that is not finite")
        return with_rows(state.local, targets, rows)

    def end(self, state: State) -> State:
        """The state with all that the server keeps."""
        alpha = self._alphas[0].numpy() if self._alphas else None
        state = replace(state, server_kept=to_arrays(self._kept, "server.kept"), alpha=alpha)
        return with_average(state, decay) if (decay := self._spec.settings.ema) else state

    def view(self, state: State) -> ServerRound:
        users = [_info(user, state, self._spec.settings) for user in self.users]
        layers, parameters, _ = self._names
        hidden = state.shared, state.local, self.logged, self._alphas
        return ServerRound(self._round, users, layers, parameters, self._kept, *hidden)


def _mean(shared: Arrays, updates: Sequence[Update]) -> Arrays:
    sums, drifts = [each.partial_sum for each in updates], [each.drift for each in updates]
    moved = weighted_mean({name: shared[name] for each in drifts for name in each}, drifts)
    mean = weighted_mean({name: shared[name] for name in sums[0]}, sums)
    return shared | mean | {name: np.asarray(shared[name] + by) for name, by in moved.items()}


def _mean_of_models(models: Sequence[Arrays], weights: Sequence[float]) -> Arrays:
    """Returns the mean where the clients' sums lack a model, or hold one that was not sent."""
    terms = list(zip(np.array(weights), models, strict=True))
    with np.errstate(all="ignore"):
        return {
            n: np.asarray(sum(w * m[n] for w, m in terms), a.dtype) for n, a in models[0].items()
        }


def _info(user: User, state: State, settings: Settings) -> UserInfo:
    losses = dict(sorted(state.losses.get(user.id, {}).items()))
    trained, steps = user.id in state.trained, user.attack_steps(settings)
    return UserInfo(user.id, user.domain, user.at, len(user.train), losses, trained, steps)


def _checked(hook: str, tensors: object, before: Arrays, whole: bool = True) -> Arrays:
    """`before` with the hook's values, in its own order and types."""
    arrays = to_arrays(tensors, f"the result of {hook}")
    if whole and (lacking := [name for name in before if name not in arrays]):
        raise InputError(f"{hook} must return every shared tensor, but lacks {listed(lacking, 6)}")
    for name, array in arrays.items():
        if name not in before:
            kind = "shared" if whole else "local"
            raise InputError(f"{hook} returned {name}, which is none of the {kind} tensors")
        if array.shape != (shape := before[name].shape):
            raise InputError(f"{hook} gave {name} the shape {array.shape}, not {shape}")
        arrays[name] = array.astype(before[name].dtype, copy=False)
        if not (np.isfinite(arrays[name]) | (array == before[name])).all():
            raise DivergedError(f"{hook} returned a {name} that is not finite")
        if name.endswith((".clean_var", ".adv_var")) and (array < 0).any():
            raise InputError(f"{hook} made {name} negative; step on server.parameter_names alone")
    return before | arrays
