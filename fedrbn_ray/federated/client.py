"""The users' side of a round. One client plays many users in turn, on one copy of the network."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from fedrbn_ray.attacks.objectives import Function
from fedrbn_ray.attacks.own import own_attack
from fedrbn_ray.config.attack import scoring_attack
from fedrbn_ray.config.schema import metrics
from fedrbn_ray.datasets.dataset import Dataset
from fedrbn_ray.datasets.users import Rows
from fedrbn_ray.federated.batches import Batches, as_tensors
from fedrbn_ray.federated.exact_sum import DeviceSum, PartialSum, can_sum, partial_sum
from fedrbn_ray.federated.initial_weights import CLEAN
from fedrbn_ray.federated.local_epochs import local_epochs
from fedrbn_ray.federated.messages import (
    AttackTask,
    Broadcast,
    EvalTask,
    JoinTask,
    TrainTask,
    Update,
    UserUpdate,
)
from fedrbn_ray.federated.reports import AttackResult, Outcome
from fedrbn_ray.federated.scoring import Scorer
from fedrbn_ray.federated.spec import TrialSpec
from fedrbn_ray.federated.user_module import plain_module
from fedrbn_ray.models.arrays import Arrays, by_name, to_arrays
from fedrbn_ray.models.dual_bn import Statistics
from fedrbn_ray.models.interface import dtype_of
from fedrbn_ray.models.network import Network
from fedrbn_ray.models.transfers import read_only, to_device_at_once, to_host
from fedrbn_ray.utils import plugins
from fedrbn_ray.utils.errors import DivergedError, InputError
from fedrbn_ray.utils.plugins import is_reference
from fedrbn_ray.utils.process_state import seed_globals
from fedrbn_ray.utils.randomness import stream

# Fixed, since the attack's random start is drawn batch by batch.
EVAL_BATCH = 128
# In units of the last place: what merging into a weight and unmerging, at every step, may leave.
_MERGE_ROUNDING = 256
_Key = tuple[str, int, int]  # Of random draws: the split, the user and the round.


class Accumulator:
    """One client's part of a round. Users may be added to it until its update is taken."""

    def __init__(
        self, network: Callable[[], Network], batches: Batches, broadcast: Broadcast
    ) -> None:
        self._network, self._batches, self._broadcast = network, batches, broadcast
        f = network()
        self._shared = read_only(broadcast.shared | broadcast.frozen, f.device)
        self._total = partial_sum(broadcast.shared, f.device)
        self._drifts: dict[str, PartialSum | DeviceSum] = {}
        self._needs_models = broadcast.spec.needs_models
        self._users: dict[int, UserUpdate] = {}

    def train(self, tasks: Sequence[TrainTask]) -> None:
        for task in tasks:
            self._users[task.user.id] = self._train(self._network(), task)

    def _train(self, f: Network, task: TrainTask) -> UserUpdate:
        f.use_precision(self._broadcast.spec.settings.precision)
        kept = f.place(task.kept)
        f.load(self._shared | to_device_at_once(task.local, f.device))
        start = time.perf_counter()
        trained = local_epochs(f, self._batches, self._broadcast, task, self._shared, kept)

        tensors = f.tensors()
        # The host's one wait for this user.
        sums, moved, *results = to_host(
            {name: terms for name, (terms, _) in trained.losses.items()},
            {name: tensors[name].ne(self._shared[name]).any() for name in self._broadcast.frozen},
            {name: tensors[name] for name in task.local},
            by_name(kept, "step.kept"),
            by_name(trained.extras, "the result of end_user_round"),
            {name: tensors[name] for name in self._shared if self._needs_models},
        )
        seconds = time.perf_counter() - start
        losses = {k: math.fsum(sums[k].tolist()) / n for k, (_, n) in trained.losses.items()}
        local, keeps, extras, model = (to_arrays(each, "a user's result") for each in results)
        before = self._broadcast.shared | self._broadcast.frozen | task.local
        if self._needs_models and not can_sum(before, model | local):
            # The user goes on from where they were, and the aggregator decides on their model.
            return UserUpdate(
                task.local, task.kept, extras, model, {}, trained.work, seconds, False
            )
        outputs = [np.array([*losses.values()]), *local.values()]
        if not all(np.isfinite(array).all() for array in outputs):
            raise DivergedError(f"user {task.user.id}'s loss or BN state is not finite")
        self._total.add(tensors, task.weight)
        for name in (name for name, changed in moved.items() if changed):
            self._add_drift(name, tensors[name], task.weight, f.handling.merges)
        return UserUpdate(local, keeps, extras, model, losses, trained.work, seconds)

    def update(self) -> Update:
        drift = {name: total.arrays()[name] for name, total in self._drifts.items()}
        return Update(self._total.arrays(), self._users, drift)

    def _add_drift(self, name: str, now: Tensor, weight: float, merges: bool) -> None:
        """A parameter without a gradient may still move: as an average of others, say."""
        sent = self._shared[name]
        rounding = _MERGE_ROUNDING * torch.finfo(sent.dtype).eps * sent.abs().max()
        if merges and (now - sent).abs().max() <= rounding:
            return
        if name not in self._drifts:
            self._drifts[name] = partial_sum({name: self._broadcast.frozen[name]}, now.device)
        self._drifts[name].add({name: now.double() - sent.double()}, weight)


class Client:
    def __init__(self, dataset: Dataset, device: torch.device | str = "cpu") -> None:
        self._dataset = dataset
        self._device = torch.device(device)
        self._batches = Batches(dataset, self._device)
        self._cached: tuple[TrialSpec, Network] | None = None

    def begin(self, broadcast: Broadcast) -> Accumulator:
        return Accumulator(partial(self._network, broadcast.spec), self._batches, broadcast)

    def train(self, broadcast: Broadcast, tasks: Sequence[TrainTask]) -> list[Update]:
        accumulator = self.begin(broadcast)
        accumulator.train(tasks)
        return [accumulator.update()]

    def evaluate(self, broadcast: Broadcast, tasks: Sequence[EvalTask]) -> dict[int, Outcome]:
        shared = read_only(broadcast.shared | broadcast.frozen, self._device)
        spec, outcomes = broadcast.spec, {}
        attack = scoring_attack(spec.settings.model_dump())
        for task in tasks:
            f = self._network(spec)
            f.load(shared | to_device_at_once(task.local, f.device))
            key = task.split, task.user.id, broadcast.round
            scorer, rows = self._scorer(f, spec, task.bn, key), getattr(task.user, task.split)
            starts = [spec.generator(self._device, *key)]
            outcome = scorer.outcome(rows, attack, starts, spec.normalizes_first)
            if task.split == "test":
                outcome = scorer.with_worst_case(outcome, attack)
            own = self._metrics(broadcast, task, rows, key)
            lacking = (name for name, value in own.items() if math.isnan(value))
            notes = {f"the mean of {name} leaves out users without a value" for name in lacking}
            outcome = outcome._replace(metrics=own, notes=outcome.notes | notes)
            outcomes[task.user.id] = outcome if task.example else outcome._replace(example=None)
        return outcomes

    def estimate_bn(self, broadcast: Broadcast, tasks: Sequence[JoinTask]) -> dict[int, Arrays]:
        """Each user's BN_c, from the images that they would have trained on, and no label."""
        shared, spec = read_only(broadcast.shared | broadcast.frozen, self._device), broadcast.spec
        estimates, seed = {}, spec.settings.seed
        for task in tasks:
            f = self._network(spec)
            f.load(shared | to_device_at_once(task.local, f.device))
            f.use_precision("float32")
            seed_globals(seed, "network", "join", task.user.id)
            rows = stream(seed, "join", task.user.id).permutation(task.user.train)
            batches = self._batches(rows, spec.settings.batch_size)
            f.estimate_bn(spec.inputs(images, f) for images, _ in batches)
            estimates[task.user.id] = f.read(name for name in task.local if name.endswith(CLEAN))
        return estimates

    def attack(self, broadcast: Broadcast, tasks: Sequence[AttackTask]) -> Iterable[AttackResult]:
        return (self._attack(self._network(broadcast.spec), broadcast, task) for task in tasks)

    def _attack(self, f: Network, broadcast: Broadcast, task: AttackTask) -> AttackResult:
        """With the run's own attack, the first start repeats the run's test, draw for draw."""
        f.load(read_only(broadcast.shared | broadcast.frozen | task.local, f.device))
        spec, place = broadcast.spec, (task.user, broadcast.round)
        source = task.source and self._source(broadcast.source or broadcast, *task.source)
        scorer = self._scorer(f, spec, task.bn, ("test", *place), source)
        purposes = ["test", *(f"restart {n}" for n in range(1, task.attack.restarts))]
        starts = (spec.generator(self._device, purpose, *place) for purpose in purposes)
        own = None
        if task.own:
            model = self._module(broadcast, task, ("test", *place))
            own = partial(own_attack, plugins.load(task.own), model, task.attack)
        found = scorer.outcome(task.rows, task.attack, starts, spec.normalizes_first, own)
        flags = found.clean.tolist(), found.attacked.tolist()
        return AttackResult(task.job, task.user, *flags, set(found.notes))

    def _metrics(self, sent: Broadcast, task: EvalTask, rows: Rows, key: _Key) -> dict[str, float]:
        """Each gets a model and images of its own, which it may change."""
        values = {}
        for name, reference in metrics(sent.spec.settings.metric).items():
            model = self._module(sent, task, key)
            images, labels = as_tensors(self._dataset, rows)
            value = plugins.load(reference)(
                model, images.to(self._device, dtype_of(model)), labels.to(self._device)
            )
            try:
                values[name] = float(value.detach() if isinstance(value, Tensor) else value)
            except (TypeError, ValueError, RuntimeError):
                raise InputError(f"the metric {name} must return one number") from None
        return {name: value if math.isfinite(value) else math.nan for name, value in values.items()}

    def _module(self, sent: Broadcast, task: EvalTask | AttackTask, key: _Key) -> nn.Module:
        module = plain_module(sent.spec, sent.shared | sent.frozen | task.local, task.bn)
        seed_globals(sent.spec.settings.seed, "network", *key)
        return module.to(self._device)

    def _scorer(
        self,
        f: Network,
        spec: TrialSpec,
        bn: Statistics,
        key: _Key,
        source: Function | None = None,
    ) -> Scorer:
        def batches(rows: Rows) -> Iterator[tuple[Tensor, Tensor]]:
            return ((spec.inputs(x, f), y) for x, y in self._batches(rows, EVAL_BATCH))

        f.use_precision("float32")  # Coarse gradients would weaken the attack, and so raise RA.
        seed_globals(spec.settings.seed, "network", *key)  # It may draw noise in evaluation too.
        model, (split, user, _) = f.fixed(bn), key
        # Our own networks hide no gradient, so their many validations are spared the checks.
        checked = split == "test" or is_reference(spec.settings.model)
        return Scorer(model, source or model, batches, user, checked)

    def _source(self, sent: Broadcast, local: Arrays, bn: Statistics) -> Function:
        f = sent.spec.network(self._device)
        f.load(read_only(sent.shared | sent.frozen | local, f.device))
        model = f.fixed(bn)
        return lambda x: model(x.to(f.dtype, memory_format=f.layout))

    def _network(self, spec: TrialSpec) -> Network:
        # A method that took the module may have frozen or hooked it, which `load` would not undo.
        cached = None if spec.handling.rebuild else self._cached
        if cached is None or cached[0].id != spec.id or cached[1].exposed:
            self._cached = cached = (spec, spec.network(self._device))
        return cached[1]
