"""`--reuse`: a trial takes the last checkpoint of its match, and is then only tested.

A match is a finished trial of another run that trained the same model.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from operator import itemgetter
from typing import Any, NamedTuple

from fedrbn_ray.config.layers import flag
from fedrbn_ray.config.schema import Settings
from fedrbn_ray.datasets.listing import Listing
from fedrbn_ray.experiments.planning import Planner
from fedrbn_ray.runs.checkpoints import Checkpoints, release
from fedrbn_ray.runs.layout import FILE_DIGESTS
from fedrbn_ray.runs.reader import StoredRun
from fedrbn_ray.runs.records import Trial
from fedrbn_ray.runs.writer import RunWriter
from fedrbn_ray.utils.errors import InputError, StorageError
from fedrbn_ray.utils.source import SOURCE, source_digest


class Match(NamedTuple):
    run: StoredRun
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
        shape = [(name, each["pool"]) for name, each in data["domains"].items()], data["classes"]
        ours = [(d.name, len(d.pool)) for d in self.listing.domains], list(self.listing.classes)
        return shape == ours and self.fingerprint in (None, data["fingerprint"])

    def difference(self, trial: Mapping[str, Any], settings: Settings) -> str | None:
        for package in ("fedrbn-ray", "torch"):  # A later release may have corrected a result.
            if trial["packages"].get(package) != version(package):
                return f"another release of {package}"
        if trial["packages"].get(SOURCE) != source_digest():
            return "a change to fedrbn-ray's source"
        # Its digest misses the files that it reads, and the values inside its objects.
        if settings.code:
            return "code of your own"
        for name in (name for name, digest in FILE_DIGESTS.items() if trial.get(digest)):
            return flag(name)
        if {actor["device"] for actor in trial["actors"]} != {self.device}:
            return "another kind of device"
        return None


def find_matches(
    runs: Sequence[StoredRun], trials: Sequence[Trial], planner: Planner, conditions: Conditions
) -> tuple[dict[str, Match], list[str]]:
    """The first match of each trial that has one, and a line on each run."""
    matches: dict[str, Match] = {}
    wanted, lines = {trial.name for trial in trials}, []
    for run in runs:
        before, refused = len(matches), set()
        if not conditions.same_data(run.manifest["data"]):
            refused.add("other data")
        for name in () if refused else _candidates(run, trials):
            settings = run.settings(name).model_copy(update={"data": trials[0].settings.data})
            if difference := conditions.difference(run.trials[name], settings):
                refused.add(difference)
                continue
            if (trial := planner.same_model(settings)) and trial.name in wanted:
                matches.setdefault(trial.name, Match(run, name))
        if len(matches) == before and not refused:
            refused.add("other settings, or no trial that is still needed")
        why = f" (passed over for {' or '.join(sorted(refused))})" if refused else ""
        lines.append(f"Reuse:  {len(matches) - before} trial(s) of {run.store}{why}")
    return matches, lines


def _candidates(run: StoredRun, trials: Sequence[Trial]) -> list[str]:
    """Those that are worth dividing the data among users for."""
    outline = itemgetter("method", "model", "seed", "rounds")
    wanted = [outline(trial.settings.model_dump()) for trial in trials]
    return [name for name in run.tested if outline(run.trials[name]["settings"]) in wanted]


def copy_checkpoint(match: Match, trial: Trial, folder: RunWriter) -> None:
    """Gives the trial its match's last checkpoint, which holds the reports of all rounds too."""
    run, name = match
    theirs = Checkpoints(
        run.store, run.trials[name]["folder"], run.settings(name), folder.fingerprint
    )
    try:
        checkpoint = theirs.load(lambda _: None)
    except StorageError as error:
        raise InputError(str(error)) from None
    if not (checkpoint and checkpoint.last.round == trial.settings.rounds):
        raise InputError("its last checkpoint is gone or damaged")
    # The result names what finished it, and a resume may have changed that.
    if not all(each.startswith(release()) for each in theirs.trained_with):
        raise InputError("some of its rounds are another release's, or of changed source")

    place = folder.files.store, folder.entries[trial.name]["folder"]
    ours = Checkpoints(*place, trial.settings, folder.fingerprint)
    ours.trained_with, ours.reports = theirs.trained_with, theirs.reports
    ours.save(checkpoint, final=True)
    how = " and ".join(sorted(theirs.trained_with))
    folder.on_notice(trial, f"reused {match}, which trained with {how}")
