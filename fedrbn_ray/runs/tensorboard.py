"""TensorBoard's event files: a folder for each trial, with the round as the step."""

import time
from typing import Any

from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import RecordWriter

from fedrbn_ray.federated.reports import FinalReport, RoundReport
from fedrbn_ray.runs.files import RunFiles
from fedrbn_ray.runs.layout import TENSORBOARD
from fedrbn_ray.runs.records import Observer, Placement, Trial
from fedrbn_ray.runs.store import storage_errors


class TensorBoard(Observer):
    """Writes at once. A `SummaryWriter` has a thread, which a full disk would end unnoticed."""

    def __init__(self, files: RunFiles) -> None:
        self._files = files
        self._writers: dict[str, Any] = {}
        self._last_round: dict[str, int] = {}

    def on_round(self, trial: Trial, report: RoundReport) -> None:
        if report.round - 1 != self._last_round.get(trial.name):
            # After a restart, TensorBoard then drops what it has of this step and later ones.
            self._write(trial, report.round, session_log=SessionLog(status=SessionLog.START))
        self._last_round[trial.name] = report.round
        self._scalars(trial, report.round, report.metrics())

    def on_finish(self, trial: Trial, report: FinalReport, actors: list[Placement]) -> None:
        self._scalars(trial, trial.settings.rounds, report.metrics())
        self._close(trial)

    def on_stop(self, trial: Trial, round_: int) -> None:
        self._close(trial)

    def on_failure(self, trial: Trial, cause: str, traceback: str = "") -> None:
        self._writers.pop(trial.name, None)

    def _scalars(self, trial: Trial, step: int, metrics: dict[str, float]) -> None:
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in metrics.items()]
        self._write(trial, step, summary=Summary(value=values))

    def _write(self, trial: Trial, step: int, **content: Any) -> None:
        folder = self._files.path / TENSORBOARD / trial.name
        with storage_errors("write", folder):
            if trial.name not in self._writers:
                folder.mkdir(parents=True, exist_ok=True)
                # Files are read in the order of their names, where the usual one has the host's.
                file = folder / f"events.out.tfevents.{time.time():.7f}"
                self._writers[trial.name] = RecordWriter(str(file))
                self._write(trial, 0, file_version="brain.Event:2")
            writer = self._writers[trial.name]
            writer.write(Event(wall_time=time.time(), step=step, **content).SerializeToString())
            writer.flush()

    def _close(self, trial: Trial) -> None:
        self._writers.pop(trial.name).close()
        self._files.changed(f"{TENSORBOARD}/{trial.name}")
