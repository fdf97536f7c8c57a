"""Writing the run folder, whose format docs/run-folder.md describes."""

import csv
import io
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from statistics import fmean
from typing import Any

from fedrbn_ray._errors import InputError, StorageError
from fedrbn_ray._records import (
    CHECKPOINTS,
    FORMAT_VERSION,
    LATER_SETTINGS,
    MANIFEST,
    Alpha,
    FinalReport,
    Placement,
    RoundReport,
    Tested,
    Trial,
    UserReport,
)
from fedrbn_ray._reports.manifest import lacking_settings, parse_manifest
from fedrbn_ray._reports.resuming import check_continues
from fedrbn_ray._reports.run_files import Row, RunFiles
from fedrbn_ray._settings.schema import Settings
from fedrbn_ray._storage.store import Folder, Store

RESULTS, ROUNDS, USERS = "results.csv", "rounds.csv", "users.csv"
LOG, TRIALS = "ray.log", "trials"
ALPHA, REPORT, REPORT_FILES = "alpha.csv", "report.html", "report"
TENSORBOARD, EVALUATIONS, EVALUATION_FILES = "tensorboard", "evaluations.csv", "evaluations"
EVALUATION_DETAILS = [f"{EVALUATION_FILES}/{n}" for n in ("users.csv", "checks.csv", "epsilon.png")]
_OURS = (
    *(MANIFEST, RESULTS, ROUNDS, USERS, LOG, TRIALS, CHECKPOINTS, ALPHA, REPORT, REPORT_FILES),
    *("model.safetensors", "last.safetensors", EVALUATIONS, EVALUATION_FILES),
)

_DONE = ("finished", "stopped")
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


def check_usable(store: Store, resume: bool = False) -> None:
    if isinstance(store, Folder) and os.path.isfile(store.path):  # noqa: PTH113 (never raises)
        raise InputError(f"--out {store} is not a folder")
    try:
        names = store.names()
    except StorageError as error:
        raise InputError(f"cannot use --out: {error}") from None
    if resume and MANIFEST in names:
        return
    for name in _OURS:
        if name in names:
            hint = "pass --resume, or " * (MANIFEST in names)
            raise InputError(
                f"--out {store} already holds a run (it has {name}); {hint}choose another folder"
            )


def _key(trial: Trial) -> dict[str, Any]:
    return {"trial": trial.name} | {name: trial.effective[name] for name in _KEY[1:]}


def _alpha_csv(alpha: Alpha) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["user", *alpha.at_users])
    rows = zip(alpha.st_users, alpha.weights, strict=True)
    writer.writerows([user, *map(float, row)] for user, row in rows)
    return text.getvalue().encode()


def _val(tested: Tested) -> dict[str, float]:
    return {"val_ra": tested.val.ra, "val_sa": tested.val.sa} if tested.val else {}


class RunFolder:
    """Creates the folder or takes it up again, and keeps it true as trials report.

    With a `remote` store, `path` is a local copy of its tables, for appending to and for reports.
    """

    def __init__(
        self,
        path: Path,
        trials: Sequence[Trial],
        about: dict[str, Any],
        resume: bool = False,
        remote: Store | None = None,
    ) -> None:
        self.path = path.absolute()
        self.files = RunFiles(self.path, remote, _COLUMNS)
        self._results: dict[str, list[Row]] = {}
        self._last_round: dict[str, int] = {}
        self._packages, self._code = about.get("packages"), about.get("code", {})
        self._sweep = about["command"] == "tune"
        # The mean of validation RA and SA, by trial and round.
        self.validations: dict[str, dict[int, float]] = {}
        self.superseded: str | None = None  # Where results went that more rounds will replace.
        self._trials = {trial.name: self._entry(trial) for trial in trials}
        self._manifest = {"format_version": FORMAT_VERSION, **about, "trials": self._trials}
        store = self.files.store
        check_usable(store, resume)
        if resume and (stored := store.read(MANIFEST)) is not None:
            self._take_up(parse_manifest(stored, store), store)
        else:
            self._write_manifest()
            for name in _COLUMNS:
                self.files.write_rows(name, [])

    def _entry(self, trial: Trial) -> dict[str, Any]:
        return {
            "status": "unfinished",
            "folder": f"{TRIALS}/{trial.name}" if self._sweep else ".",
            "settings": trial.settings.model_dump(),
            "users": trial.users,
            "at_users": trial.at_users,
            "extendable": trial.extendable,
            "points": [point._asdict() for point in trial.points],
        }

    def add(self, trials: Sequence[Trial], search: dict[str, Any] | None) -> None:
        """All trials so far, after a search has drawn more."""
        for trial in trials:
            entry = self._entry(trial)
            self._trials.setdefault(trial.name, entry)["points"] = entry["points"]
        self._manifest["search"] = search
        self._write_manifest()

    @property
    def trial_folders(self) -> dict[str, str]:
        return {name: trial["folder"] for name, trial in self._trials.items()}

    @property
    def reached(self) -> dict[str, int]:
        """The last round that each trial has in rounds.csv."""
        return dict(self._last_round)

    def is_finished(self, trial: Trial) -> bool:
        """Or stopped early, which leaves no work either."""
        return self._trials[trial.name]["status"] in _DONE

    @property
    def finished(self) -> bool:
        return all(trial["status"] in _DONE for trial in self._trials.values())

    def _take_up(self, stored: dict[str, Any], store: Store) -> None:
        alphas = [f"{folder}/{ALPHA}" for folder in self.trial_folders.values()]
        self.files.download(*_COLUMNS, LOG, *alphas)
        tables = {name: self.files.read_rows(name, stored["trials"]) for name in _COLUMNS}
        self._last_round = {row["trial"]: int(row["round"]) for row in tables[ROUNDS]}
        check_continues(stored, self._manifest, self._last_round, store)

        results: dict[str, list[Row]] = {}
        for row in tables[RESULTS]:
            results.setdefault(row["trial"], []).append(row | lacking_settings(row))
        with_users = {row["trial"] for row in tables[USERS]}
        for name, old in stored["trials"].items():
            extended = old["settings"]["rounds"] < self._trials[name]["settings"]["rounds"]
            whole = old["status"] == "finished" and name in results.keys() & with_users
            if whole and not extended:
                self._trials[name], self._results[name] = old, results[name]
            elif old["status"] == "stopped":
                self._trials[name] = old
            else:
                if whole:
                    self.superseded = f"before-resume-{len(stored.get('resumed', [])) + 1}"
                self._trials[name] |= {
                    key: old[key] for key in ("started", "notices") if key in old
                }
        for row in tables[ROUNDS]:
            settings, round_ = self._trials[row["trial"]]["settings"], int(row["round"])
            if round_ < settings["rounds"] and round_ % (settings["eval_every"] or 1):
                row |= {"val_ra": "", "val_sa": ""}  # It was the last round, and is no more.
            self._note_validation(row)

        keys = ("created", "arguments", "directory", "packages", "code", "hardware")
        now = {key: self._manifest.get(key) for key in keys}
        resumed = [*stored.get("resumed", []), now]
        self._manifest = stored | {"trials": self._trials, "resumed": resumed}
        if self.superseded and MANIFEST not in store.names(self.superseded):
            for name in (*_COLUMNS, MANIFEST):
                self.files.write(f"{self.superseded}/{name}", store.read(name) or b"")
        for name in (EVALUATIONS, *EVALUATION_DETAILS) if self.superseded else ():
            if (evaluated := store.read(name)) is not None:
                self.files.write(f"{self.superseded}/{name}", evaluated)
                store.delete(name)
        # The manifest last: it must never give an old result a new number of rounds.
        self._write_results()
        self.files.write_rows(USERS, (r for r in tables[USERS] if r["trial"] in self._results))
        self.files.write_rows(ROUNDS, tables[ROUNDS])
        self._write_manifest()

    def on_start(self, trial: Trial) -> None:
        now = datetime.now(UTC).isoformat(timespec="seconds")
        self._trials[trial.name].setdefault("started", now)
        self._write_manifest()

    def on_round(self, trial: Trial, report: RoundReport) -> None:
        self.on_rounds(trial, [report])

    def on_rounds(self, trial: Trial, reports: Sequence[RoundReport]) -> None:
        first = reports[0].round
        if first <= self._last_round.get(trial.name, 0):  # It fell back to a checkpoint.
            old = self.files.read_rows(ROUNDS, self._trials)
            kept = (r for r in old if r["trial"] != trial.name or int(r["round"]) < first)
            self.files.write_rows(ROUNDS, kept)
        self._last_round[trial.name] = reports[-1].round
        rows = [_key(trial) | {"round": report.round} | report.metrics() for report in reports]
        self.files.append_rows(ROUNDS, rows)
        for row in rows:
            self._note_validation(row)

    def _note_validation(self, row: Row) -> None:
        if row.get("val_ra", "") != "":
            score = fmean([float(row["val_ra"]), float(row["val_sa"])])
            self.validations.setdefault(row["trial"], {})[int(row["round"])] = score

    def on_finish(self, trial: Trial, report: FinalReport, actors: list[Placement]) -> None:
        notes = list(report.notes)
        if any(actor.gpus and actor.device == "cpu" for actor in actors):
            notes.append("the actors held GPUs that CUDA could not use, and ran on the CPU")
        if trial.settings.precision == "tf32" and any(actor.device == "cpu" for actor in actors):
            notes.append("TF32 needs CUDA, so training was in float32")
        for bn, tested in report.tests.items():
            self.files.append_rows(
                USERS, [_key(trial) | {"test_bn": bn} | u._asdict() for u in tested.users]
            )
        if report.alpha:
            self.files.write(
                f"{self._trials[trial.name]['folder']}/{ALPHA}", _alpha_csv(report.alpha)
            )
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
        self._write_results()
        self._trials[trial.name].update(
            status="finished",
            actors=[actor._asdict() for actor in actors],
            packages=self._packages,
            code={name: self._code[name] for name in trial.code if name in self._code},
        )
        self._write_manifest()

    def on_stop(self, trial: Trial, round_: int) -> None:
        self._trials[trial.name].update(status="stopped", stopped_round=round_)
        self._write_manifest()

    def on_notice(self, trial: Trial, notice: str) -> None:
        self._trials[trial.name].setdefault("notices", []).append(notice)
        self._write_manifest()

    def on_failure(self, trial: Trial, cause: str) -> None:
        if trial.name not in self._results:
            self._trials[trial.name].update(status="failed", cause=cause)
            with suppress(StorageError):  # A full disk may be the very cause, which must be shown.
                self._write_manifest()

    def _write_results(self) -> None:
        # In the order of the space, whichever trial finished first.
        rows = (row for name in self._trials for row in self._results.get(name, ()))
        self.files.write_rows(RESULTS, rows)

    def _write_manifest(self) -> None:
        self.files.write(MANIFEST, json.dumps(self._manifest, indent=2).encode())
