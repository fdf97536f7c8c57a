"""W&B and MLflow. Each is fed by a thread of the command, so its trouble never reaches a trial."""

import logging
import os
import queue
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from time import time
from typing import Any, Literal

from fedrbn_ray.federated.reports import FinalReport, RoundReport
from fedrbn_ray.runs.records import Observer, Placement, Trial
from fedrbn_ray.utils.errors import InputError
from fedrbn_ray.utils.paths import without_paths

_PROJECT = "fedrbn-ray"
_SECONDS_AT_EXIT = 60.0  # For a call that does not return.
_Status = Literal["FINISHED", "FAILED", "KILLED"]
# W&B would also record the machine, the command, the code, its repository and all packages.
_NOTHING_ELSE: dict[str, Any] = {
    **dict.fromkeys(("x_disable_meta", "x_disable_stats", "x_disable_machine_info"), True),
    **dict.fromkeys(("disable_git", "disable_code", "disable_job_creation", "label_disable"), True),
    **dict.fromkeys(("save_code", "x_save_requirements"), False),
    **dict.fromkeys(("host", "program", "program_abspath", "program_relpath"), _PROJECT),
}


def _settings(trial: Trial) -> dict[str, Any]:
    return without_paths(trial.settings.model_dump())


class _Service(ABC):
    @abstractmethod
    def start(self, trial: Trial) -> Any:
        """Returns the trial's run there."""

    @abstractmethod
    def log(self, run: Any, step: int, metrics: dict[str, float]) -> None: ...

    @abstractmethod
    def end(self, run: Any, status: _Status) -> None: ...


class _Wandb(_Service):
    def __init__(self, group: str) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        if wandb.setup().settings.mode not in ("offline", "dryrun", "disabled"):
            wandb.login()
        quiet = wandb.Settings(console="off", silent=True, **_NOTHING_ELSE)
        project = os.getenv("WANDB_PROJECT", _PROJECT)
        self._init = partial(wandb.init, project=project, group=group, settings=quiet)

    def start(self, trial: Trial) -> Any:
        config = {"trial": {"name": trial.name, "settings": _settings(trial)}}
        return self._init(name=trial.name, config=config, reinit="create_new")

    def log(self, run: Any, step: int, metrics: dict[str, float]) -> None:
        run.log(metrics)

    def end(self, run: Any, status: _Status) -> None:
        run.finish(exit_code=0 if status == "FINISHED" else 1)


class _MLflow(_Service):
    def __init__(self, group: str) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        from mlflow import MlflowClient, entities

        logging.getLogger("mlflow").setLevel(logging.WARNING)
        self._client, self._entities, self._group = MlflowClient(), entities, group
        name = os.getenv("MLFLOW_EXPERIMENT_NAME", _PROJECT)
        known = self._client.get_experiment_by_name(name)
        self._experiment = known.experiment_id if known else self._client.create_experiment(name)

    def start(self, trial: Trial) -> Any:
        tags = {"run": self._group, "trial_name": trial.name}
        run = self._client.create_run(self._experiment, tags=tags, run_name=trial.name).info.run_id
        settings = {f"settings/{name}": v for name, v in _settings(trial).items()}
        values = ({"name": trial.name} | settings).items()
        params = [self._entities.Param(f"trial/{name}", str(value)) for name, value in values]
        self._client.log_batch(run, params=params)
        return run

    def log(self, run: Any, step: int, metrics: dict[str, float]) -> None:
        now = int(1000 * time())
        values = [self._entities.Metric(name, v, now, step) for name, v in metrics.items()]
        self._client.log_batch(run, metrics=values)

    def end(self, run: Any, status: _Status) -> None:
        self._client.set_terminated(run, status)


class _Tracker(Observer):
    def __init__(self, name: str, service: _Service, say: Callable[[str], None]) -> None:
        self._name, self._service, self._say = name, service, say
        self._open: set[str] = set()
        self._runs: dict[str, Any] = {}  # The thread's own.
        self._calls = queue.Queue[Callable[[], None] | None]()
        self._handled = self._lost = 0
        self._thread = threading.Thread(target=self._send, daemon=True)
        self._thread.start()

    def on_round(self, trial: Trial, report: RoundReport) -> None:
        self._log(trial, report.round, report.metrics())

    def on_finish(self, trial: Trial, report: FinalReport, actors: list[Placement]) -> None:
        self._log(trial, trial.settings.rounds, report.metrics())
        self._end(trial.name, "FINISHED")

    def on_stop(self, trial: Trial, round_: int) -> None:
        self._end(trial.name, "FINISHED")

    def on_failure(self, trial: Trial, cause: str, traceback: str = "") -> None:
        self.on_start(trial)
        self._end(trial.name, "FAILED")

    def on_start(self, trial: Trial) -> None:
        self._open.add(trial.name)
        self._calls.put(partial(self._run, trial))

    def close(self) -> None:
        for name in sorted(self._open):
            self._end(name, "KILLED")
        self._calls.put(None)
        self._thread.join(_SECONDS_AT_EXIT / 20)
        if self._thread.is_alive():
            self._say(f"Waiting for {self._name}; Ctrl-C leaves it incomplete")
        before = -1
        while self._thread.is_alive() and self._handled > before:
            before = self._handled
            self._thread.join(_SECONDS_AT_EXIT)
        if lost := self._lost + (self._calls.qsize() if self._thread.is_alive() else 0):
            self._say(f"Note: {self._name} lacks {lost} update(s); the run's own files have all")

    def _log(self, trial: Trial, step: int, metrics: dict[str, float]) -> None:
        metrics = metrics | {"training_iteration": step}
        self._calls.put(lambda: self._service.log(self._run(trial), step, metrics))

    def _end(self, name: str, status: _Status) -> None:
        def end() -> None:
            if name in self._runs:
                self._service.end(self._runs.pop(name), status)

        self._open.discard(name)
        self._calls.put(end)

    def _run(self, trial: Trial) -> Any:
        """Started at the first call that gets through."""
        if trial.name not in self._runs:
            self._runs[trial.name] = self._service.start(trial)
        return self._runs[trial.name]

    def _send(self) -> None:
        for call in iter(self._calls.get, None):
            try:
                call()
                self._handled += 1
            except Exception as error:
                if not self._lost:
                    self._say(f"Note: cannot log to {self._name}, and training goes on: {error}")
                self._lost += 1


@contextmanager
def tracking(name: str, group: str, say: Callable[[str], None]) -> Iterator[Observer]:
    """A missing key or a wrong address is refused here, before any training."""
    try:
        service = _Wandb(group) if name == "wandb" else _MLflow(group)
    except Exception as error:
        raise InputError(f"cannot log to {name}: {error}") from None
    tracker = _Tracker(name, service, say)
    try:
        yield tracker
    finally:
        tracker.close()
