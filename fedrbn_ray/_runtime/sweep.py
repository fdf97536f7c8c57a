"""Running trials under Ray Tune, passing on what they report, and restarting those that die."""

import logging
import pickle
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ray import tune
from ray.tune.experiment import Trial as TuneTrial

from fedrbn_ray._errors import StorageError
from fedrbn_ray._records import Observer, Trial
from fedrbn_ray._runtime.causes import describe
from fedrbn_ray._runtime.cluster import live_nodes
from fedrbn_ray._runtime.driver import Driver, SweepContext
from fedrbn_ray._runtime.early_stopping import EarlyStopping
from fedrbn_ray._runtime.sizing import Plan, room_for

_RETRIES = 3  # For a trial, without a new round in between.
_SECONDS_FOR_NODES = 600


def run_trials(
    trials: Sequence[Trial],
    context: SweepContext,
    observers: Sequence[Observer],
    early_stopping: EarlyStopping | None = None,
    trackers: Sequence[tune.Callback] = (),
) -> None:
    """Tune's own retries would wait for ever on a cluster that has shrunk. So each pass gives
    Tune the trials that are left, sized to the nodes that are left."""
    # It warns that Tune's own result files are missing, and the run folder's replace them.
    logging.getLogger("ray.tune.analysis").setLevel(logging.ERROR)
    relay = _Relay(trials, observers, early_stopping)
    while relay.left:
        if not (room := _wait_for_room(context.plan)):
            relay.give_up(f"no node had room for a client actor for {_SECONDS_FOR_NODES} seconds")
            return
        plan = replace(context.plan, actors=min(context.plan.actors, room))
        try:
            _one_pass(relay, replace(context, plan=plan), room, trackers)
        except Exception:
            if relay.storage_error:  # Tune has buried it in a traceback.
                raise relay.storage_error from None
            raise


def _wait_for_room(plan: Plan) -> int:
    deadline = time.monotonic() + _SECONDS_FOR_NODES
    while not (room := room_for(plan, live_nodes())) and time.monotonic() < deadline:
        time.sleep(2)
    return room


def _one_pass(
    relay: "_Relay", context: SweepContext, room: int, trackers: Sequence[tune.Callback]
) -> None:
    plan = context.plan
    bundle = {"CPU": plan.cpus_per_actor, "GPU": plan.gpus_per_actor}
    # The driver's own bundle is empty: it works only while its clients wait.
    resources = tune.PlacementGroupFactory([{}] + [bundle] * plan.actors)
    # Longest first, so that the sweep does not end with one long trial and idle cores.
    configs = [
        {
            "name": trial.name,
            "settings": trial.settings.model_dump(),
            "test_bns": trial.test_bns,
            "image_costs": trial.image_costs,
        }
        for trial in sorted(relay.left.values(), key=lambda trial: -trial.work)
    ]
    # Tune fills every CPU, but the plan may have held back for memory's sake.
    held_back = plan.concurrent_trials < min(len(configs), room // plan.actors)
    # Nothing reads Tune's own state, which is pickled: trials resume from their checkpoints.
    with tempfile.TemporaryDirectory(prefix="fedrbn-", ignore_cleanup_errors=True) as state:
        tune.Tuner(
            tune.with_resources(tune.with_parameters(Driver, context=context), resources),
            param_space={"trial": tune.grid_search(configs)},
            tune_config=tune.TuneConfig(
                reuse_actors=True,
                scheduler=relay.early_stopping,
                max_concurrent_trials=plan.concurrent_trials if held_back else None,
                trial_name_creator=_name,
                trial_dirname_creator=_name,
            ),
            run_config=tune.RunConfig(
                name=Path(state).name,
                storage_path=state,
                verbose=0,
                callbacks=[relay, *trackers],
                stop=_Stranded(relay, plan),
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            ),
        ).fit()


def _name(trial: TuneTrial) -> str:
    return str(trial.config["trial"]["name"])


def _cause(trial: TuneTrial) -> str:
    # Tune's own getters read its storage, to which it copies these files only later.
    if not trial.pickled_error_file:
        return Path(trial.error_file).read_text().strip().splitlines()[-1]
    return describe(pickle.loads(Path(trial.pickled_error_file).read_bytes()))


class _Relay(tune.Callback):
    def __init__(
        self,
        trials: Sequence[Trial],
        observers: Sequence[Observer],
        early_stopping: EarlyStopping | None,
    ) -> None:
        self.early_stopping = early_stopping
        self.left = {trial.name: trial for trial in trials}
        self.running: set[str] = set()
        self.storage_error: StorageError | None = None
        self._observers = observers
        self._deaths: Counter[str] = Counter()
        self._furthest: Counter[str] = Counter()

    def __getstate__(self) -> dict[str, Any]:
        # Tune pickles its run config, and the observers hold a terminal and open files.
        return {}

    def give_up(self, cause: str) -> None:
        for name in list(self.left):
            self._fail(name, cause)

    def on_trial_start(self, iteration: int, trials: Any, trial: TuneTrial, **info: Any) -> None:
        self.running.add(_name(trial))
        self._tell(lambda observer: observer.on_start(self.left[_name(trial)]))

    def on_trial_result(
        self, iteration: int, trials: Any, trial: TuneTrial, result: dict[str, Any], **info: Any
    ) -> None:
        ours = self.left[name := _name(trial)]
        for notice in result["notices"]:
            self._notify(name, notice)
        if report := result.get("round_report"):
            if report.round > self._furthest[name]:
                self._furthest[name], self._deaths[name] = report.round, 0
            self._tell(lambda observer: observer.on_round(ours, report))
            if self.early_stopping and name in self.early_stopping.stopped:
                self._tell(lambda observer: observer.on_stop(ours, report.round))
                self._end(name)
        elif "failure" in result:
            self._fail(name, result["failure"])
        else:
            final, placements = result["final_report"], result["placements"]
            self._tell(lambda observer: observer.on_finish(ours, final, placements))
            self._end(name)

    def on_trial_error(self, iteration: int, trials: Any, trial: TuneTrial, **info: Any) -> None:
        if (name := _name(trial)) not in self.left:  # An actor may die between two trials.
            return
        self.running.discard(name)
        self._deaths[name] += 1
        if self._deaths[name] > _RETRIES:
            self._fail(name, f"its driver died {self._deaths[name]} times: {_cause(trial)}")
        else:
            self._notify(name, "its driver died, and it goes on after the trials that wait")

    def _tell(self, call: Callable[[Observer], None]) -> None:
        try:
            for observer in self._observers:
                call(observer)
        except StorageError as error:
            self.storage_error = error
            raise  # Before the next step saves a round that rounds.csv lacks.

    def _notify(self, name: str, notice: str) -> None:
        self._tell(lambda observer: observer.on_notice(self.left[name], notice))

    def _fail(self, name: str, cause: str) -> None:
        self._tell(lambda observer: observer.on_failure(self.left[name], cause))
        self._end(name)

    def _end(self, name: str) -> None:
        del self.left[name]
        self.running.discard(name)


class _Stranded(tune.Stopper):
    """Ends a pass in which nothing runs, and no trial fits the nodes any more."""

    def __init__(self, relay: _Relay, plan: Plan) -> None:
        self._relay, self._plan = relay, plan

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        return not self._relay.running and room_for(self._plan, live_nodes()) < self._plan.actors
