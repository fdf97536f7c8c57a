"""Running trials under Ray Tune, and passing on what they report."""

import logging
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ray
from ray import tune
from ray.exceptions import RayTaskError
from ray.tune.experiment import Trial as TuneTrial

from fedrbn_ray._data.dataset import Dataset
from fedrbn_ray._errors import DivergedError
from fedrbn_ray._records import Observer, Trial
from fedrbn_ray._runtime.driver import Driver, SweepContext
from fedrbn_ray._runtime.sizing import Plan


def run_trials(
    trials: Sequence[Trial],
    dataset: Dataset,
    plan: Plan,
    folders: dict[str, Path],
    tune_folder: Path,
    observers: Sequence[Observer],
) -> None:
    """`folders` has, by trial, the absolute path that its weights are written to."""
    context = SweepContext(plan, ray.put(dataset), folders)
    bundle = {"CPU": plan.cpus_per_actor, "GPU": plan.gpus_per_actor}
    # The driver's own bundle is empty: it works only while its clients wait.
    resources = tune.PlacementGroupFactory([{}] + [bundle] * plan.actors)
    # Longest first, so that the sweep does not end with one long trial and idle cores.
    configs = [
        {
            "name": trial.name,
            "settings": trial.settings.model_dump(),
            "test_bns": trial.test_bns,
            "forward_macs": trial.forward_macs,
        }
        for trial in sorted(trials, key=lambda trial: -trial.work)
    ]
    # It warns that Tune's own result files are missing, and the run folder's replace them.
    logging.getLogger("ray.tune.analysis").setLevel(logging.ERROR)
    tune.Tuner(
        tune.with_resources(tune.with_parameters(Driver, context=context), resources),
        param_space={"trial": tune.grid_search(configs)},
        tune_config=tune.TuneConfig(
            reuse_actors=True, trial_name_creator=_name, trial_dirname_creator=_name
        ),
        run_config=tune.RunConfig(
            name=tune_folder.name,
            storage_path=str(tune_folder.parent),
            verbose=0,
            callbacks=[_Relay(trials, observers)],
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
        ),
    ).fit()


def _name(trial: TuneTrial) -> str:
    return str(trial.config["trial"]["name"])


def _cause(trial: TuneTrial) -> str:
    # Tune's own getters read the run folder, to which it copies these files only later.
    if not trial.pickled_error_file:
        return Path(trial.error_file).read_text().strip().splitlines()[-1]
    error = pickle.loads(Path(trial.pickled_error_file).read_bytes())
    while isinstance(error, RayTaskError):
        error = error.cause
    if isinstance(error, DivergedError):
        return f"training diverged ({error}); try a lower --lr"
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    # An actor that failed to start carries the real cause at the end of a traceback.
    ends = dict.fromkeys(lines[:1] + lines[-1:])
    return f"{type(error).__name__}: {' '.join(ends)}"


class _Relay(tune.Callback):
    def __init__(self, trials: Sequence[Trial], observers: Sequence[Observer]) -> None:
        self._trials = {trial.name: trial for trial in trials}
        self._observers = observers

    def __getstate__(self) -> dict[str, Any]:
        # Tune pickles its run config, and the observers hold a terminal and open files.
        return {}

    def on_trial_start(self, iteration: int, trials: Any, trial: TuneTrial, **info: Any) -> None:
        for observer in self._observers:
            observer.on_start(self._trials[_name(trial)])

    def on_trial_result(
        self, iteration: int, trials: Any, trial: TuneTrial, result: dict[str, Any], **info: Any
    ) -> None:
        ours = self._trials[_name(trial)]
        for observer in self._observers:
            observer.on_round(ours, result["round_report"])
            if result["done"]:
                observer.on_finish(ours, result["final_report"], result["placements"])

    def on_trial_error(self, iteration: int, trials: Any, trial: TuneTrial, **info: Any) -> None:
        cause = _cause(trial)
        for observer in self._observers:
            observer.on_failure(self._trials[_name(trial)], cause)
