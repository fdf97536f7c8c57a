"""`--reuse`: a trial takes the last checkpoint of its twin, which is a finished trial of another
run that trained the same model, and is then only tested."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from typing import Any, NamedTuple

from fedrbn_ray._data.listing import Listing
from fedrbn_ray._errors import InputError, StorageError
from fedrbn_ray._evaluation.stored_run import StoredRun
from fedrbn_ray._federation.checkpoints import Checkpoints, release
from fedrbn_ray._federation.trials import Planner
from fedrbn_ray._plugins import is_reference
from fedrbn_ray._records import RoundReport, Trial
from fedrbn_ray._reports.provenance import domain_sizes
from fedrbn_ray._reports.run_files import csv_rows
from fedrbn_ray._reports.run_folder import ROUNDS, RunFolder
from fedrbn_ray._source import SOURCE, source_digest


class Source(StoredRun):
    @cached_property
    def rounds(self) -> dict[str, list[dict[str, str]]]:
        by_trial = defaultdict(list)
        for row in csv_rows(self.read(ROUNDS)):
            by_trial[row.get("trial", "")].append(row)
        return by_trial


class Twin(NamedTuple):
    run: Source
    name: str

    def __str__(self) -> str:
        return f"{self.name} of {self.run.store}"


@dataclass(frozen=True)
class Conditions:
    """What must be the same besides the settings."""

    listing: Listing
    fingerprint: str | None  # A dry run decodes no image, and has none.
    device: str

    def same_data(self, data: Mapping[str, Any]) -> bool:
        shape = [*data["domains"].items()], data["classes"]
        ours = [*domain_sizes(self.listing.domains).items()], list(self.listing.classes)
        return shape == ours and self.fingerprint in (None, data["fingerprint"])

    def difference(self, trial: Mapping[str, Any]) -> str | None:
        for package in ("fedrbn-ray", "torch"):  # A later release may have corrected a result.
            if trial.get("packages", {}).get(package) != version(package):
                return f"another release of {package}"
        if trial["packages"].get(SOURCE) != source_digest():
            return "a change to fedrbn-ray's source"
        # Its digest misses the files that it reads, and the values inside its objects.
        if any(is_reference(trial["settings"][name]) for name in ("method", "model")):
            return "a method or model of your own"
        if {actor["device"] for actor in trial.get("actors", [])} != {self.device}:
            return "another kind of device"
        return None


def find_twins(
    runs: Sequence[Source], trials: Sequence[Trial], planner: Planner, conditions: Conditions
) -> tuple[dict[str, Twin], list[str]]:
    """The first twin of each trial that has one, and a line on each run."""
    twins: dict[str, Twin] = {}
    wanted, lines = {trial.name for trial in trials}, []
    for run in runs:
        before, refused = len(twins), set()
        if not conditions.same_data(run.manifest["data"]):
            refused.add("other data")
        for name in () if refused else _candidates(run, trials):
            if difference := conditions.difference(run.trials[name]):
                refused.add(difference)
                continue
            settings = run.settings(name).model_copy(update={"data": trials[0].settings.data})
            if (trial := planner.twin(settings)) and trial.name in wanted:
                twins.setdefault(trial.name, Twin(run, name))
        if len(twins) == before and not refused:
            refused.add("other settings, or no trial that is still needed")
        why = f" (passed over for {' or '.join(sorted(refused))})" * bool(refused)
        lines.append(f"Reuse:  {len(twins) - before} trial(s) of {run.store}{why}")
    return twins, lines


def _candidates(run: Source, trials: Sequence[Trial]) -> Iterator[str]:
    """Those that are worth dividing the data among users for."""

    def outline(settings: Mapping[str, Any]) -> tuple[Any, ...]:
        return tuple(settings.get(name) for name in ("method", "model", "seed", "rounds"))

    outlines = [outline(trial.settings.model_dump()) for trial in trials]
    for name, stored in run.trials.items():
        if stored["status"] == "finished" and outline(stored["settings"]) in outlines:
            yield name


def take_over(twin: Twin, trial: Trial, folder: RunFolder) -> list[RoundReport]:
    """Copies the twin's rounds and last checkpoint, and returns the rounds."""
    run, name = twin
    fingerprint, last = run.manifest["data"]["fingerprint"], trial.settings.rounds
    theirs = Checkpoints(run.store, run.trials[name]["folder"], run.settings(name), fingerprint)
    try:
        standing = theirs.load(lambda _: None)
        reports = [RoundReport.from_row(row) for row in run.rounds[name]]
    except StorageError as error:
        raise InputError(str(error)) from None
    except (KeyError, TypeError, ValueError, AttributeError):
        raise InputError(f"its {ROUNDS} is damaged") from None
    if not (standing and standing.last.round == last):
        raise InputError("its last checkpoint is gone or damaged")
    # The manifest names what finished it, and a resume may have changed that.
    if not all(each.startswith(release()) for each in theirs.trained_with):
        raise InputError("some of its rounds are another release's, or of changed source")
    if [report.round for report in reports] != list(range(1, last + 1)):
        raise InputError(f"its {ROUNDS} lacks some rounds")

    folder.on_rounds(trial, reports)  # As ever, a round is in the table before its checkpoint.
    place = folder.files.store, folder.trial_folders[trial.name]
    ours = Checkpoints(*place, trial.settings, fingerprint)
    ours.trained_with = theirs.trained_with
    ours.save(standing, final=True)
    how = " and ".join(sorted(theirs.trained_with))
    folder.on_notice(trial, f"reused {twin}, which trained with {how}")
    return reports
