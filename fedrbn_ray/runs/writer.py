"""Writing the run folder, whose format docs/run-folder.md describes."""

import json
import os
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from fedrbn_ray.config.schema import metrics
from fedrbn_ray.federated.reports import Alpha, FinalReport, RoundReport, score_columns
from fedrbn_ray.runs import layout
from fedrbn_ray.runs.background import saving_now_and_then
from fedrbn_ray.runs.files import Row, RunFiles
from fedrbn_ray.runs.layout import ALPHA, COLUMNS, MANIFEST, OUTCOMES, RESULTS, ROUNDS, USERS
from fedrbn_ray.runs.manifest import parse_manifest
from fedrbn_ray.runs.migrations import for_every_point
from fedrbn_ray.runs.outcomes import outcomes_file
from fedrbn_ray.runs.records import Observer, Placement, Trial
from fedrbn_ray.runs.resuming import check_continues, same_code
from fedrbn_ray.runs.store import Folder, Store
from fedrbn_ray.runs.superseding import forget_training, set_aside
from fedrbn_ray.utils.errors import InputError, StorageError
from fedrbn_ray.utils.paths import ShortPaths

_DONE = ("finished", "stopped")
_CHOICES = ("example_images", "same_code")  # A resume may change them.
_PAUSE_IN_A_FOLDER, _PAUSE_IN_A_BUCKET = 0.1, 15.0  # Seconds between saves, at least.


def check_usable(store: Store, resume: bool = False) -> None:
    if isinstance(store, Folder) and os.path.isfile(store.path):  # noqa: PTH113 (never raises)
        raise InputError(f"--out {store} is not a folder")
    try:
        names = store.names()
    except StorageError as error:
        raise InputError(f"cannot use --out: {error}") from None
    held = [name for name in layout.OURS if name in names]
    if held and not (resume and MANIFEST in names):
        hint = "pass --resume, or " if MANIFEST in names else ""
        raise InputError(
            f"--out {store} already holds a run (it has {held[0]}); {hint}choose another folder"
        )


def _key(trial: Trial) -> dict[str, Any]:
    return {"trial": trial.name} | {name: trial.effective[name] for name in layout.KEY[1:]}


def _alpha_csv(alpha: Alpha) -> bytes:
    rows = zip(["user", *alpha.st_users], chain([alpha.at_users], alpha.weights), strict=True)
    lines = (",".join(map(str, [user, *np.asarray(row).tolist()])) + "\n" for user, row in rows)
    return "".join(lines).encode()


class RunWriter(Observer):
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
        still_ours: Callable[[], bool] = lambda: True,
        rerun: Collection[str] = (),
        is_same_code: bool = False,
    ) -> None:
        self._still_ours = still_ours
        self._pause = _PAUSE_IN_A_BUCKET if remote else _PAUSE_IN_A_FOLDER
        self._lock, self._saving = threading.Lock(), threading.Lock()
        self._unsaved: set[str] = set()
        self.path = path.absolute()
        short = ShortPaths(value for trial in trials for _, value in trial.settings)
        columns = {name for trial in trials for name in metrics(trial.settings.metric)}
        self.files = RunFiles(self.path, remote, short, columns)
        self._results: dict[str, list[Row]] = {}
        self.reached: dict[str, int] = {}  # The last round that each trial has in rounds.csv.
        self._packages, self._code = about.get("packages"), about.get("code", {})
        self._examples: int = about.get("example_images", 0)
        self._sweep = about["command"] == "tune"
        # The mean of validation RA and SA, by trial and round.
        self.validations: dict[str, dict[int, float]] = {}
        self.superseded: str | None = None  # Where the results went that a resume will replace.
        self.without_weights: list[str] = []  # Trials that had finished, and are taken up again.
        self.planned = {trial.name: trial for trial in trials}
        self.fingerprint: str = about["data"]["fingerprint"]
        self._trials = {trial.name: self._entry(trial) for trial in trials}
        self._manifest = {"format_version": layout.FORMAT_VERSION, **about, "trials": self._trials}
        self._manifest["same_code"] = {}
        store = self.files.store
        check_usable(store, resume)
        if resume and (stored := store.read(MANIFEST)) is not None:
            manifest = parse_manifest(stored, store)
            self._manifest["same_code"] = same_code(manifest, self._code, is_same_code)
            self._take_up(manifest, store, rerun)
        else:
            self._write_manifest()
            for name in COLUMNS:
                self.files.write_rows(name, [])

    def _entry(self, trial: Trial) -> dict[str, Any]:
        return {
            "status": "unfinished",
            "folder": f"{layout.TRIALS}/{trial.name}" if self._sweep else ".",
            "settings": trial.settings.model_dump(),
            "users": trial.users,
            "at_users": trial.at_users,
            "unseen_users": trial.unseen_users,
            "extendable": trial.extendable,
            "handling": trial.handling._asdict(),
            "init_digest": trial.start and trial.start.digest,
            "partition_digest": trial.partition and trial.partition.digest,
            "points": [point._asdict() for point in trial.points],
            "code": {name: self._code[name] for name in trial.code if name in self._code},
        }

    def add(self, trials: Sequence[Trial], search: dict[str, Any] | None) -> None:
        """All trials so far, after a search has drawn more."""
        with self._changing(RESULTS):  # A finished trial may have a new point.
            for trial in trials:
                entry = self._entry(trial)
                self._trials.setdefault(trial.name, entry)["points"] = entry["points"]
                self.planned[trial.name] = trial
            self._manifest["search"] = search
        self._save()  # No table may hold a trial that the manifest lacks.

    @contextmanager
    def lagging(self, say: Callable[[str], None]) -> Iterator[None]:
        """Inside it, whatever is written whole is saved only now and then. After a kill, a trial
        that had just finished is tested again, and rounds.csv is filled in from checkpoints."""
        self.files.lagging = True
        try:
            with saving_now_and_then(self._save, self._pause, say):
                yield
        finally:
            self.files.lagging = False

    @contextmanager
    def _changing(self, *tables: str) -> Iterator[None]:
        """The manifest, and these tables."""
        with self._lock:
            yield
            self._unsaved |= {MANIFEST, *tables}
        if not self.files.lagging:
            self._save()

    def _save(self) -> None:
        with self._saving:
            if (self._unsaved or self.files.behind) and not self._still_ours():
                raise StorageError(f"another command has taken over {self.files.store}")
            with self._lock:
                if RESULTS in self._unsaved:
                    self._write_results()
                if self._unsaved:
                    self._write_manifest()
                self._unsaved.clear()
            self.files.catch_up()

    @property
    def trial_folders(self) -> dict[str, str]:
        return {name: trial["folder"] for name, trial in self._trials.items()}

    def is_finished(self, trial: Trial) -> bool:
        """Or stopped early, which leaves no work either."""
        return self._trials[trial.name]["status"] in _DONE

    def has_other_code(self, trial: Trial) -> bool:
        return self._changed_code(self._trials[trial.name]) is not None

    def _changed_code(self, entry: dict[str, Any]) -> str | None:
        """Returns a part of the user's own that has changed since the trial ran with it."""
        same, stored = self._manifest["same_code"], entry.get("code", {}).items()
        return next((k for k, old in stored if self._code.get(k) not in (old, same.get(old))), None)

    @property
    def finished(self) -> bool:
        return all(trial["status"] in _DONE for trial in self._trials.values())

    def _take_up(self, stored: dict[str, Any], store: Store, rerun: Collection[str]) -> None:
        own = [f"{at}/{name}" for at in self.trial_folders.values() for name in (ALPHA, OUTCOMES)]
        self.files.download(*COLUMNS, layout.LOG, *own)
        tables = {name: self.files.read_rows(name, stored["trials"]) for name in COLUMNS}
        self.reached = {row["trial"]: int(row["round"]) for row in tables[ROUNDS]}
        check_continues(stored, self._manifest, self._trained(stored["trials"], store), store)

        tables[ROUNDS] = [row for row in tables[ROUNDS] if row["trial"] not in rerun]
        self.reached = {name: last for name, last in self.reached.items() if name not in rerun}

        results: dict[str, list[Row]] = {}
        replaced = set[str]()
        for row in tables[RESULTS]:
            results.setdefault(row["trial"], []).append(row)
        with_users = {row["trial"] for row in tables[USERS]}
        for name, old in stored["trials"].items():
            extended = old["settings"]["rounds"] < self._trials[name]["settings"]["rounds"]
            whole = old["status"] == "finished" and name in results.keys() & with_users
            if lost := whole and not set(layout.WEIGHTS) <= set(store.names(old["folder"])):
                self.without_weights.append(name)
            points = self._trials[name]["points"]
            untested = {p["test_bn"] for p in points} - {p["test_bn"] for p in old["points"]}
            if whole and not (extended or lost or untested or name in rerun):
                self._trials[name], self._results[name] = old | {"points": points}, results[name]
            elif old["status"] == "stopped":
                self._trials[name] = old
            else:
                begun = name not in rerun and store.names(f"{old['folder']}/{layout.CHECKPOINTS}")
                if begun and (part := self._changed_code(old)):
                    raise InputError(
                        f"--resume cannot continue {name}: the code of {part} has changed; pass "
                        f"--rerun {name}, or --same-code if the change cannot alter a result"
                    )
                if whole:
                    replaced.add(name)
                kept = () if name in rerun else ("started", "notices")
                self._trials[name] |= {k: old[k] for k in kept if k in old}
        for row in tables[ROUNDS]:
            settings, round_ = self._trials[row["trial"]]["settings"], int(row["round"])
            if round_ < settings["rounds"] and round_ % (settings["eval_every"] or 1):
                row |= {
                    n: "" for n in row if n.startswith("val_")
                }  # It was the last round, and is no more.
            self._note_validation(row)

        keys = ("created", "arguments", "directory", "packages", "code", "hardware")
        resumed = [*stored.get("resumed", []), {key: self._manifest.get(key) for key in keys}]
        grown = {"trials": self._trials, "left_out": self._manifest["left_out"], "resumed": resumed}
        self._manifest = stored | grown | {k: self._manifest.get(k) for k in _CHOICES}
        if replaced:
            self.superseded = f"before-resume-{len(resumed)}"
            set_aside(self.files, self.superseded, replaced)
        for name in rerun:
            forget_training(store, self._trials[name]["folder"])
        # The manifest last: it must never give an old result a new number of rounds.
        self._write_results()
        self.files.write_rows(USERS, (r for r in tables[USERS] if r["trial"] in self._results))
        self.files.write_rows(ROUNDS, tables[ROUNDS])
        self._write_manifest()

    def _trained(self, stored: dict[str, Any], store: Store) -> dict[str, int]:
        """How far each trial got. After a kill, a bucket's checkpoints are ahead of its table."""
        trained = dict(self.reached)
        for name, old in stored.items():
            if self._trials.get(name, old)["settings"]["rounds"] != old["settings"]["rounds"]:
                files = store.names(f"{old['folder']}/{layout.CHECKPOINTS}")
                saved = (
                    int(found[1]) for found in map(layout.CHECKPOINT.fullmatch, files) if found
                )
                trained[name] = max([trained.get(name, 0), *saved])
        return trained

    def on_start(self, trial: Trial) -> None:
        now = datetime.now(UTC).isoformat(timespec="seconds")
        with self._changing():
            self._trials[trial.name].setdefault("started", now)

    def on_round(self, trial: Trial, report: RoundReport) -> None:
        self.on_rounds(trial, [report])

    def on_rounds(self, trial: Trial, reports: Sequence[RoundReport]) -> None:
        first = reports[0].round
        if first <= self.reached.get(trial.name, 0):  # It fell back to a checkpoint.
            old = self.files.read_rows(ROUNDS, self._trials)
            kept = (r for r in old if r["trial"] != trial.name or int(r["round"]) < first)
            self.files.write_rows(ROUNDS, kept)
        self.reached[trial.name] = reports[-1].round
        rows = [_key(trial) | {"round": report.round} | report.metrics() for report in reports]
        self.files.append_rows(ROUNDS, rows)
        for row in rows:
            self._note_validation(row)

    def _note_validation(self, row: Row) -> None:
        if row.get("val_ra", "") != "":
            score = fmean([float(row["val_ra"]), float(row["val_sa"])])
            self.validations.setdefault(row["trial"], {})[int(row["round"])] = score

    def on_finish(self, trial: Trial, report: FinalReport, actors: list[Placement]) -> None:
        notes = [*trial.notes, *report.notes]
        on_cpu = [actor for actor in actors if actor.device == "cpu"]
        if any(actor.gpus for actor in on_cpu):
            notes.append("the actors held GPUs that CUDA could not use, and ran on the CPU")
        if trial.settings.precision == "tf32" and on_cpu:
            notes.append("TF32 needs CUDA, so training was in float32")
        for bn, tested in report.tests.items():
            key = _key(trial) | {"test_bn": bn}
            own = {user: dict(each.metrics) for user, each in enumerate(tested.outcomes)}
            self.files.append_rows(
                USERS, [key | user._asdict() | own.get(user.user, {}) for user in tested.users]
            )
        folder = self._trials[trial.name]["folder"]
        if all(tested.outcomes for tested in report.tests.values()):
            self.files.write(f"{folder}/{OUTCOMES}", outcomes_file(report.tests, self._examples))
        if report.alpha:
            self.files.write(f"{folder}/{ALPHA}", _alpha_csv(report.alpha))
        macs, paper_macs = report.counted_macs or (trial.macs, trial.paper_macs)
        common = {"trial": trial.name, **trial.effective, "macs": macs, "paper_macs": paper_macs}
        common |= {"users": trial.users, "at_users": trial.at_users}
        common |= {"unseen_users": trial.unseen_users}
        common |= {"tested_round": report.round, "notes": "; ".join(notes)}
        with self._changing(RESULTS):
            self._results[trial.name] = [
                common
                | {"test_bn": bn}
                | tested.test._asdict()
                | dict(tested.others)
                | score_columns("val", tested.val)
                | score_columns("unseen", tested.unseen)
                for bn, tested in report.tests.items()
            ]
            self._trials[trial.name].update(
                status="finished",
                actors=[actor._asdict() for actor in actors],
                packages=self._packages,
            )

    def on_stop(self, trial: Trial, round_: int) -> None:
        with self._changing():
            self._trials[trial.name].update(status="stopped", stopped_round=round_)

    def on_notice(self, trial: Trial, notice: str) -> None:
        with self._changing():
            self._trials[trial.name].setdefault("notices", []).append(notice)

    def on_failure(self, trial: Trial, cause: str, traceback: str = "") -> None:
        if trial.name not in self._results:
            # A full disk may be the very cause, which must be shown.
            with suppress(StorageError), self._changing():
                self._trials[trial.name].update(status="failed", cause=cause, traceback=traceback)

    def _write_results(self) -> None:
        # In the order of the space, whichever trial finished first.
        rows = (row for name in self._trials for row in self._results.get(name, ()))
        self.files.write_rows(RESULTS, for_every_point(rows, self._trials))

    def _write_manifest(self) -> None:
        self.files.write(MANIFEST, json.dumps(self._manifest, indent=2).encode())
