"""What a reader of some results must be told: what is missing, or is not as it seems."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import partial

import pandas as pd

from fedrbn_ray.config.schema import OWN
from fedrbn_ray.reporting.configurations import Configuration, SeedResult, varied
from fedrbn_ray.runs.reader import StoredRun
from fedrbn_ray.utils.grouping import grouped
from fedrbn_ray.utils.plugins import is_reference
from fedrbn_ray.utils.source import SOURCE
from fedrbn_ray.utils.text import listed

_some = partial(listed, most=6)
_MOST_NOTES = 8  # Or they would not fit under a table.


def remarks(
    runs: Sequence[StoredRun],
    configs: Sequence[Configuration],
    repeats: Sequence[tuple[SeedResult, SeedResult]],
    merged_versions: bool,
) -> list[str]:
    found = _on_trials(runs, configs) + _repeats(repeats) + _mixed(configs)
    if any(config.versions for config in configs):
        found.append("A file of yours has several versions, which only --same-code averages.")
    if merged_versions:
        found.append(
            "Several versions of a file of yours count as one, by --same-code or because an "
            "earlier release's digest cannot be compared."
        )
    return found + _without_effect(configs)


def _on_trials(runs: Sequence[StoredRun], configs: Sequence[Configuration]) -> list[str]:
    noted, failed, stopped, unfinished = defaultdict(list), [], [], []
    outcomes = (outcome for config in configs for outcome in config.by_seed.values())
    for outcome in {(o.run, o.trial): o for o in outcomes}.values():
        name = f"{outcome.run.name}/{outcome.trial}" if len(runs) > 1 else outcome.trial
        run = outcome.run
        trial, result = run.manifest["trials"][outcome.trial], run.tested.get(outcome.trial)
        if outcome.result and pd.notna(outcome.result["notes"]):
            for note in outcome.result["notes"].split("; "):
                noted[note].append(name)
        if result and result.answers(trial):  # Or it stands until a resume has replaced it.
            continue
        if trial["status"] == "failed":
            failed.append(f"Failed: {name}: {trial.get('cause')}")
        elif trial["status"] == "stopped":
            stopped.append(name)
        else:
            unfinished.append(name)
    notes = grouped(noted, lambda note: tuple(noted[note]))
    left_out = (f"Left out: {each['cause']}." for r in runs for each in r.manifest["left_out"])
    said = (note for run in runs for note in run.manifest["data"]["notes"])
    # A file's name may be a patient's.
    data_notes = (f"Note on the data: {note.partition(', such as ')[0]}." for note in said)
    return [
        *dict.fromkeys([*left_out, *data_notes]),
        *(f"Note on {listed(noted[n[0]], 2)}: {'; '.join(n)}." for n in notes[:_MOST_NOTES]),
        *["The other notes are in results.csv."] * (len(notes) > _MOST_NOTES),
        *([f"Stopped early by ASHA, and so not tested: {_some(stopped)}"] if stopped else []),
        *failed,
        *([f"Unfinished: {_some(unfinished)}"] if unfinished else []),
    ]


def _mixed(configs: Sequence[Configuration]) -> list[str]:
    """A later release may have corrected a result, and devices round differently."""
    sources, versions = set(), defaultdict(set)
    for outcome in (outcome for config in configs for outcome in config.finished):
        packages = outcome.entry["packages"]
        release = packages["fedrbn-ray"]
        if SOURCE in packages:
            versions[f"the code of fedrbn-ray {release}"].add(packages[SOURCE])
        for actor in outcome.entry["actors"][:1]:
            sources.add(f"fedrbn-ray {release} on {actor['device']}")
    origins = [" and ".join(sorted(sources))] if len(sources) > 1 else []
    for name, digests in versions.items():
        if len(digests) > 1:
            origins.append(f"{len(digests)} versions of {name}")
    return [f"These results come from {origin}." for origin in origins]


def _repeats(repeats: Sequence[tuple[SeedResult, SeedResult]]) -> list[str]:
    if not repeats:
        return []
    differ = [a.trial for a, b in repeats if any(a.result[s] != b.result[s] for s in ("ra", "sa"))]
    remark = f"{len(repeats)} result(s) repeat an earlier folder's settings and seed, counted once."
    if differ:
        remark += f" Their scores differ for {_some(differ)}; the first are used."
    return [remark]


def _without_effect(configs: Sequence[Configuration]) -> list[str]:
    """A hook that never runs, or state that is lost, shows as a setting that changes nothing."""

    def numbers(config: Configuration) -> Hashable:
        others = [value for name, value in config.settings.items() if not name.startswith(OWN)]
        rounds = [
            each.rounds.filter(regex="_loss$").to_csv(index=False) for each in config.finished
        ]
        return *others, *rounds, config.spread("ra"), config.spread("sa")

    own = (c for c in configs if c.finished and is_reference(c.settings["method"]))
    return [
        f"{_some(varied(same))} made no difference to {_some([c.finished[0].trial for c in same])}."
        for same in grouped(own, numbers)
        if len(same) > 1
    ]
