"""Writing the run folder, whose format docs/run-folder.md describes."""

import csv
import io
import json
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from fedrbn_ray._errors import InputError
from fedrbn_ray._files import write_atomically
from fedrbn_ray._records import (
    FORMAT_VERSION,
    LATER_SETTINGS,
    Alpha,
    FinalReport,
    Placement,
    RoundReport,
    Tested,
    Trial,
    UserReport,
)
from fedrbn_ray._settings.schema import Settings

MANIFEST, RESULTS, ROUNDS, USERS = "manifest.json", "results.csv", "rounds.csv", "users.csv"
LOG, TUNE_STATE, TRIALS = "ray.log", "ray-tune", "trials"
ALPHA, REPORT, REPORT_FILES = "alpha.csv", "report.html", "report"
_OURS = (
    MANIFEST,
    RESULTS,
    ROUNDS,
    USERS,
    LOG,
    TUNE_STATE,
    TRIALS,
    ALPHA,
    REPORT,
    REPORT_FILES,
    "model.safetensors",
    "last.safetensors",
)

_KEY = ["trial", "method", "lambda", "seed"]
_COLUMNS = {
    RESULTS: list(
        dict.fromkeys(
            [
                *_KEY,
                *("ra", "sa", "val_ra", "val_sa", "macs", "paper_macs"),
                *("users", "at_users", "tested_round"),
                *(name for name in Settings.names() if name not in LATER_SETTINGS),
                "notes",
                *LATER_SETTINGS,  # Last, so that the older columns keep their places.
            ]
        )
    ),
    ROUNDS: [
        *_KEY,
        *("round", "train_seconds", "clean_loss", "adv_loss", "calibration_loss"),
        *("val_ra", "val_sa", "epoch_seconds"),
    ],
    USERS: [*_KEY, "test_bn", *UserReport._fields],
}


def check_unused(path: Path) -> None:
    try:
        if path.exists() and not path.is_dir():
            raise InputError(f"--out {path} is not a folder")
        for name in _OURS:
            if (path / name).exists():
                raise InputError(
                    f"--out {path} already holds a run (it has {name}); choose another folder"
                )
    except OSError as error:
        raise InputError(f"cannot use --out {path}: {error.strerror}") from None


def _csv(name: str, rows: Iterable[dict[str, Any]], header: bool) -> bytes:
    text = io.StringIO()
    writer = csv.DictWriter(text, _COLUMNS[name], lineterminator="\n")
    if header:
        writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode()


def _key(trial: Trial) -> dict[str, Any]:
    return {"trial": trial.name} | {name: trial.effective[name] for name in _KEY[1:]}


def _alpha_csv(alpha: Alpha) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["user", *alpha.at_users])
    writer.writerows([user, *row] for user, row in zip(alpha.st_users, alpha.weights, strict=True))
    return text.getvalue().encode()


def _val(report: RoundReport | Tested) -> dict[str, float]:
    return {"val_ra": report.val.ra, "val_sa": report.val.sa} if report.val else {}


class RunFolder:
    """Creates the folder, and keeps it true as trials report."""

    def __init__(self, path: Path, trials: Sequence[Trial], about: dict[str, Any]) -> None:
        self.path = path.absolute()  # Trials run in another directory.
        self._results: dict[str, list[dict[str, Any]]] = {}
        self._trials: dict[str, dict[str, Any]] = {
            trial.name: {
                "status": "unfinished",
                "folder": f"{TRIALS}/{trial.name}" if about["command"] == "tune" else ".",
                "settings": trial.settings.model_dump(),
                "users": trial.users,
                "at_users": trial.at_users,
                "points": [point._asdict() for point in trial.points],
            }
            for trial in trials
        }
        self._manifest = {"format_version": FORMAT_VERSION, **about, "trials": self._trials}
        try:
            path.mkdir(parents=True, exist_ok=True)
            check_unused(path)
            # Of two commands that start together, only one can create this.
            (path / MANIFEST).touch(exist_ok=False)
        except OSError as error:
            raise InputError(f"cannot write {error.filename}: {error.strerror}") from None
        for name in _COLUMNS:
            write_atomically(self.path / name, _csv(name, [], header=True))
        self._write_manifest()

    @property
    def trial_folders(self) -> dict[str, Path]:
        return {name: self.path / trial["folder"] for name, trial in self._trials.items()}

    @property
    def finished(self) -> bool:
        return len(self._results) == len(self._trials)

    def on_start(self, trial: Trial) -> None:
        self._trials[trial.name]["started"] = datetime.now(UTC).isoformat(timespec="seconds")
        self._write_manifest()

    def on_round(self, trial: Trial, report: RoundReport) -> None:
        row = _key(trial) | {"round": report.round, "train_seconds": round(report.train_seconds, 4)}
        row["epoch_seconds"] = round(report.epoch_seconds, 4)
        losses = {f"{name}_loss": loss for name, loss in report.losses.items()}
        self._append(ROUNDS, [row | losses | _val(report)])

    def on_finish(self, trial: Trial, report: FinalReport, actors: list[Placement]) -> None:
        notes = list(report.notes)
        if any(actor.gpus and actor.device == "cpu" for actor in actors):
            notes.append("the actors held GPUs that CUDA could not use, and ran on the CPU")
        if trial.settings.precision == "tf32" and any(actor.device == "cpu" for actor in actors):
            notes.append("TF32 needs CUDA, so training was in float32")
        for bn, tested in report.tests.items():
            self._append(USERS, [_key(trial) | {"test_bn": bn} | u._asdict() for u in tested.users])
        if report.alpha:
            folder = self.path / self._trials[trial.name]["folder"]
            write_atomically(folder / ALPHA, _alpha_csv(report.alpha))
        common = {
            "trial": trial.name,
            **trial.effective,
            "macs": trial.macs,
            "paper_macs": trial.paper_macs,
            "users": trial.users,
            "at_users": trial.at_users,
            "tested_round": report.round,
            "notes": "; ".join(notes),
        }
        self._results[trial.name] = [
            common | {"test_bn": bn} | tested.test._asdict() | _val(tested)
            for bn, tested in report.tests.items()
        ]
        # In the order of the space, whichever trial finished first.
        rows = (row for name in self._trials for row in self._results.get(name, ()))
        write_atomically(self.path / RESULTS, _csv(RESULTS, rows, header=True))
        self._trials[trial.name].update(status="finished", actors=[a._asdict() for a in actors])
        self._write_manifest()

    def on_failure(self, trial: Trial, cause: str) -> None:
        if trial.name not in self._results:  # An actor may die between two trials.
            self._trials[trial.name].update(status="failed", cause=cause)
            self._write_manifest()

    def _append(self, name: str, rows: list[dict[str, Any]]) -> None:
        with (self.path / name).open("ab") as file:
            file.write(_csv(name, rows, header=False))

    def _write_manifest(self) -> None:
        write_atomically(self.path / MANIFEST, json.dumps(self._manifest, indent=2).encode())
