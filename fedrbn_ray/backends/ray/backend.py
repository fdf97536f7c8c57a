"""The Ray back end: the cluster that it joins, or a local one that starts only if needed."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import ray

from fedrbn_ray.backends.base import Backend, T
from fedrbn_ray.backends.failures import TrialError
from fedrbn_ray.backends.ray.cluster import implied_address, join, logging_to, start_local
from fedrbn_ray.backends.ray.driver import SweepContext
from fedrbn_ray.backends.ray.early_stopping import EarlyStopping
from fedrbn_ray.backends.ray.faults import explain_remote
from fedrbn_ray.backends.ray.nodes import live_nodes, on_every_node
from fedrbn_ray.backends.ray.pool import ActorPool, StoredDataset
from fedrbn_ray.backends.ray.scaling import SECONDS_FOR_NODES, Scaler
from fedrbn_ray.backends.ray.tuner import run_trials
from fedrbn_ray.backends.sizing import (
    Needs,
    Node,
    Sizing,
    holdings,
    local_node,
    room_for,
    size_evaluation,
    size_trials,
)
from fedrbn_ray.backends.trial import RunContext
from fedrbn_ray.config.launch import Launch
from fedrbn_ray.config.schema import Settings
from fedrbn_ray.datasets.dataset import Dataset
from fedrbn_ray.federated.messages import Executor
from fedrbn_ray.models.quirks import Footprint
from fedrbn_ray.runs.records import Observer, Trial
from fedrbn_ray.runs.writer import RunWriter
from fedrbn_ray.utils.errors import InputError
from fedrbn_ray.utils.plugins import OwnCode
from fedrbn_ray.utils.terminal import make_console

_SECONDS_FOR_LAST_LINES = 0.5  # Ray relays what actors print ten times a second.
# Tune's pickles pin a data set for as long as the caller's Ray lives, so calls share one copy.
_stored: dict[tuple[str, str, str], StoredDataset] = {}


class RayBackend(Backend):
    def __init__(self, launch: Launch, stack: ExitStack, judged: Sequence[Settings] = ()) -> None:
        address = launch.address or implied_address()
        self._launch, self.console = launch.model_copy(update={"address": address}), make_console()
        self.nodes = stack.enter_context(join(address)) if address else [local_node()]
        self._asha = EarlyStopping(judged) if judged else None
        self._one = Sizing(1, launch.cpus_per_actor, launch.gpus_per_actor or 0, 1)

    def await_room(self) -> None:
        if not self._lacks_nodes():
            return
        gpu = f" and {self._one.gpus_per_actor:g} GPU" if self._one.gpus_per_actor else ""
        node = f"node with {self._one.cpus_per_actor:g} CPU{gpu}"
        minutes, deadline = SECONDS_FOR_NODES // 60, time.monotonic() + SECONDS_FOR_NODES
        have = holdings(self._launch, self.nodes)
        self.say(f"Waiting up to {minutes} minutes for a {node}: {have}")
        if not (asks := self._launch.max_actors):
            self.say("None is asked for; to ask an autoscaler, pass --max-actors")
        just_one = self._launch.model_copy(update={"max_actors": asks and 1}), self._one
        with closing(Scaler(*just_one, Needs(Footprint(), 1, 1), self.nodes, self.say)) as scaler:
            while not room_for(self._one, live_nodes()):
                if time.monotonic() > deadline:
                    raise InputError(f"no {node} joined within {minutes} minutes")
                scaler.update(trials=1)
                time.sleep(0.5)
        self.nodes = live_nodes(ask_gpus=True)

    def size_trials(self, trials: Sequence[Trial]) -> Sizing:
        for code in {trial.code for trial in trials}:
            OwnCode.of(code)  # Refuses what cannot be sent, before anything is written.
        return size_trials(self._launch, self._expected_nodes(), trials)

    def tell_of_nodes(self, trials: Sequence[Trial]) -> None:
        if self._launch.address:
            have = holdings(self._launch, self.nodes)
            most = Needs.of(trials).most(self._launch, len(trials))
            asks = f"up to {most} actors" if self._launch.max_actors else "no more"
            self.say(f"Nodes:  {have}; the run asks for {asks}, and grows as nodes join")

    def size_attacks(self, needs: Needs) -> Sizing:
        return size_evaluation(self._launch, self._expected_nodes(), needs)

    def _expected_nodes(self) -> list[Node]:
        """A dry run asks for none."""
        if not self._lacks_nodes():
            return self.nodes
        return [Node(self._one.cpus_per_actor, math.ceil(self._one.gpus_per_actor))]

    def _lacks_nodes(self) -> bool:
        return bool(self._launch.address) and not room_for(self._one, self.nodes)

    @contextmanager
    def _scaler(self, sizing: Sizing, needs: Needs | None) -> Iterator[Scaler | None]:
        if not (self._launch.address and needs):
            yield None
            return
        with closing(Scaler(self._launch, sizing, needs, self.nodes, self.say)) as scaler:
            yield scaler

    @contextmanager
    def running(self, dataset: Dataset, log: Path) -> Iterator[None]:
        self.say("Starting the actors" if self._launch.address else "Starting Ray and the actors")
        handler = logging.FileHandler(log, encoding="utf-8")
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        with logging_to(handler), ExitStack() as stack:
            if not self._launch.address:
                stack.enter_context(start_local(self.nodes[0]))
            # The command owns it, so it outlives any driver.
            ours = ray.get_runtime_context()
            key = ours.get_node_id(), ours.get_job_id(), dataset.fingerprint()
            if key not in _stored:
                _stored[key] = ray.put(dataset.portable() if self._launch.address else dataset)
            self._dataset = _stored[key]
            yield
            time.sleep(_SECONDS_FOR_LAST_LINES)

    def run_trials(
        self, trials: list[Trial], sizing: Sizing, folder: RunWriter, observers: list[Observer]
    ) -> None:
        code = {names: OwnCode.of(names) for names in {trial.code for trial in trials}}
        by_name, run = {trial.name: trial for trial in trials}, RunContext.of(folder)
        if self._asha:
            stops = self._asha.add(list(folder.planned.values()), folder.rounds)
            # A kill may have come between a trial's last row and the record of its stop.
            for name, round_ in stops & {(name, folder.reached.get(name, 0)) for name in by_name}:
                folder.on_stop(by_name.pop(name), round_)
                self.say(f"{name}: stopped early, after round {round_}")
        with self._scaler(sizing, Needs.of(trials)) as scaler:
            rest = self._dataset, code, self._launch.frozen_after, scaler and scaler.quota()
            context = SweepContext(run, by_name, sizing, *rest)
            run_trials(context, observers, self._asha, scaler, self.say)

    @contextmanager
    def clients(
        self, sizing: Sizing, models: Sequence[str], needs: Needs | None = None
    ) -> Iterator[Executor]:
        own, patience = OwnCode.of(models), self._launch.frozen_after
        with self._scaler(sizing, needs) as scaler:
            quota = (lambda: scaler.update(1).actors) if scaler else None
            with closing(ActorPool(sizing, self._dataset, own, self.say, patience, quota)) as pool:
                try:
                    yield pool
                except ray.exceptions.RayError as error:
                    raise explain_remote(error) from None

    def on_every_node(self, call: Callable[[], T]) -> Iterator[tuple[str, T | TrialError]]:
        return on_every_node(call)
