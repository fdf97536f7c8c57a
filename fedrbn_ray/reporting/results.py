"""The results of several runs, gathered so that nothing but seeds is ever averaged."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from math import isfinite, nan
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

import pandas as pd

from fedrbn_ray.config.attack import Attack, scoring_attack
from fedrbn_ray.config.schema import OWN, TASK, metrics
from fedrbn_ray.config.values import counts
from fedrbn_ray.reporting.corruptions import named_rows
from fedrbn_ray.runs.files import Row
from fedrbn_ray.runs.jobs import Job, stored_jobs
from fedrbn_ray.runs.layout import FILE_DIGESTS
from fedrbn_ray.runs.reader import StoredRun
from fedrbn_ray.utils.files import expanded
from fedrbn_ray.utils.grouping import grouped
from fedrbn_ray.utils.paths import ShortPaths
from fedrbn_ray.utils.plugins import is_reference
from fedrbn_ray.utils.source import SOURCE
from fedrbn_ray.utils.text import listed

AT_SETTING = ("at_ratio", "at_domains")
MEASURES = {"ra": "RA", "worst_ra": "worst RA", "sa": "SA"}  # By column.

_some = partial(listed, most=6)
_jobs_of = lru_cache(8)(stored_jobs)


class Spread(NamedTuple):
    mean: float
    std: float | None  # The sample standard deviation, which one seed does not have.
    seeds: int
    is_metric: bool = False  # The user's own, of any scale, where lower may be better.

    @classmethod
    def of(cls, values: Sequence[float], is_metric: bool = False) -> "Spread | None":
        if not values or any(pd.isna(value) or not isfinite(value) for value in values):
            return None
        values = [*map(float, values)]  # `stdev` fails on NumPy's integers.
        return cls(
            fmean(values), stdev(values) if len(values) > 1 else None, len(values), is_metric
        )


@dataclass(frozen=True)
class SeedResult:
    """What one seed gave, or has given so far."""

    run: StoredRun
    trial: str
    test_bn: str | None
    result: dict[str, Any] = field(compare=False)  # Empty until the trial has finished.

    @property
    def has_alpha(self) -> bool:
        return self.run.has_alpha(self.trial)

    @cached_property
    def rounds(self) -> pd.DataFrame:
        return self.run.rounds[self.run.rounds["trial"] == self.trial]

    @cached_property
    def users(self) -> pd.DataFrame:
        users = self.run.users[self.run.users["trial"] == self.trial]
        return users[users["test_bn"].fillna("") == (self.test_bn or "")]

    @property
    def trained_users(self) -> pd.DataFrame:
        return self.users[self.users["role"] != "unseen"]

    @cached_property
    def by_domain_and_role(self) -> dict[Any, Any]:
        return self.users.groupby(["domain", "role"]).mean(numeric_only=True).to_dict("index")

    @property
    def jobs(self) -> list[Job]:
        ours = self.trial, self.test_bn
        return [
            j for j in _jobs_of(self.run).values() if (j.target.trial, j.target.test_bn) == ours
        ]

    @property
    def evaluations(self) -> list[tuple[str, Row]]:
        """By the text of the attack."""
        return named_rows(self.evaluated)

    @cached_property
    def evaluated(self) -> list[Any]:
        rows = self.run.evaluations[self.run.evaluations["trial"] == self.trial].to_dict("records")
        rows = [row for row in rows if (row["test_bn"] if self.test_bn else None) == self.test_bn]
        trained_with = self.run.trials[self.trial].get("code", {}).values()
        return [row for row in rows if row["code"] in trained_with] or rows


class Name(NamedTuple):
    """The user's own."""

    text: str
    stands_for: frozenset[str]  # The settings that it tells.
    place: int


@dataclass(eq=False)
class Configuration:
    """One point of a space, with all of its seeds."""

    settings: dict[str, Any]
    domains: list[str]
    classes: list[str]
    smallest_pool: int
    test_images: int  # In all of the data.
    users: int
    at_users: int
    unseen_users: int
    by_seed: dict[int, SeedResult] = field(default_factory=dict)
    name: Name | None = None

    @property
    def finished(self) -> list[SeedResult]:
        return [outcome for _, outcome in sorted(self.by_seed.items()) if outcome.result]

    def spread(self, column: str) -> Spread | None:
        """Over the seeds that have the column, which an earlier release's may lack."""
        values = (outcome.result.get(column, nan) for outcome in self.finished)
        return Spread.of([value for value in values if pd.notna(value)], self.has_metric(column))

    @property
    def metrics(self) -> list[str]:
        return [*metrics(self.settings["metric"])]

    def has_metric(self, column: str) -> bool:
        return column in self.metrics or column.removeprefix("unseen_") in self.metrics

    @property
    def only_guesses(self) -> bool:
        """Whether always giving the commonest class would score as well."""
        sa, majority = self.spread("sa"), self.spread("majority_sa")
        return bool(sa and majority and sa.mean <= majority.mean + 1e-9)

    @property
    def imbalanced(self) -> bool:
        """Whether the commonest class has clearly more than an even share."""
        even, majority = 100 / len(self.classes), self.spread("majority_sa")
        return bool(majority and majority.mean > min(1.5 * even, even + 10))

    @property
    def validation(self) -> float | None:
        ra, sa = self.spread("val_ra"), self.spread("val_sa")
        return (ra.mean + sa.mean) / 2 if ra and sa else None

    @property
    def attack(self) -> Attack:
        return scoring_attack(self.settings)

    @property
    def demoting_budgets(self) -> str | None:
        """Its attack budgets, if a 0 among them overrules who the AT setting makes AT."""
        budgets: str = self.settings["attack_budgets"] or "none"
        return budgets if 0 in counts(budgets) else None

    @property
    def study(self) -> tuple[Any, ...]:
        """Scores that differ in this answer different questions, and share no figure."""
        return *self.setting, self.settings["unseen_domains"]

    @property
    def setting(self) -> tuple[Any, ...]:
        """What the studies that leave each domain out in turn have in common."""
        return *self.values(("data", "threat_model", "test_set")), self.attack

    @property
    def task(self) -> tuple[Any, ...]:
        """Only scores on the same task rank their rows. More AT users would simply always win."""
        return self.values(sorted(TASK - {"seed"}))

    def values(self, names: Iterable[str]) -> tuple[Any, ...]:
        return tuple(self.settings[name] for name in names)


@dataclass
class Results:
    runs: list[StoredRun]
    configs: list[Configuration]
    remarks: list[str]  # What is missing, and what is not as it seems.
    compared: Sequence[Sequence[str]] = ()  # The pairs of rows that the user asks about.
    names: Sequence[Sequence[str]] = ()  # The rows that the user has named, and their names.
    same_code: bool = False

    @property
    def settings(self) -> list[list[Configuration]]:
        return grouped(self.configs, lambda config: config.setting)

    @property
    def studies(self) -> list[list[Configuration]]:
        return grouped(self.configs, lambda config: config.study)


def by_at_setting(configs: Iterable[Configuration]) -> list[list[Configuration]]:
    """Configurations of one study with the same users, whose scores can be compared."""
    return grouped(configs, lambda c: (c.study, c.values(AT_SETTING), c.demoting_budgets, c.users))


def over_unseen_domains(configs: Iterable[Configuration]) -> list[list[Configuration]]:
    """Those that differ only in the domain that they leave out."""

    def rest(config: Configuration) -> Hashable:
        settings = config.settings
        return *(v for k, v in settings.items() if k != "unseen_domains"), settings[
            "unseen_domains"
        ] == "none"

    return grouped(configs, rest)


def measures(configs: Sequence[Configuration]) -> dict[str, str]:
    """Returns those that any of them has. Runs from before 0.8 lack worst RA."""
    known = any(config.spread("worst_ra") for config in configs)
    ours = {name: text for name, text in MEASURES.items() if known or name != "worst_ra"}
    return ours | {name: name for config in configs for name in config.metrics}


def varied(configs: Sequence[Configuration]) -> list[str]:
    """The settings that tell these configurations apart."""
    names = configs[0].settings if configs else ()
    return [name for name in names if len({c.settings[name] for c in configs} - {None}) > 1]


def gather(folders: Sequence[str | Path], same_code: bool = False) -> Results:
    distinct = {f if "://" in str(f) else expanded(f).resolve(): f for f in folders}
    runs = [StoredRun(folder) for folder in distinct.values()]
    configs: dict[Hashable, Configuration] = {}
    repeats: list[tuple[SeedResult, SeedResult]] = []
    same = {old: new for run in runs for old, new in run.manifest.get("same_code", {}).items()}
    versions = {} if same_code else _versions(runs, same)
    for run, data in zip(runs, _data_names(runs), strict=True):
        about = run.manifest["data"]
        pool = min(domain["pool"] for domain in about["domains"].values())
        tests = sum(domain.get("test", 0) for domain in about["domains"].values())
        rows: list[Any] = run.results.fillna({"test_bn": ""}).to_dict("records")
        results = {(row["trial"], row["test_bn"] or None): row for row in rows}
        for name, trial in run.trials.items():
            for point in trial["points"]:
                settings = point["settings"] | {"data": data} | versions.get((run, name), {})
                seed, bn = settings.pop("seed"), point["test_bn"]
                sizes = pool, tests, trial["users"], trial["at_users"], trial["unseen_users"]
                config = Configuration(settings, list(about["domains"]), about["classes"], *sizes)
                config = configs.setdefault(frozenset(settings.items()), config)
                outcome = SeedResult(run, name, bn, results.get((name, bn), {}))
                first = config.by_seed.setdefault(seed, outcome)
                if outcome.result and not first.result:
                    config.by_seed[seed] = outcome
                elif outcome.result and first is not outcome:
                    repeats.append((first, outcome))
    in_order = list(configs.values())
    names = dict.fromkeys(name for config in in_order for name in config.settings)
    stored = [value for r in runs for t in r.trials.values() for value in t["settings"].values()]
    short = ShortPaths([*stored, *(run.manifest.get("directory") for run in runs)])
    for config in in_order:  # Methods have settings of their own.
        config.settings = names | short.within(config.settings)
    remarks = _remarks(runs, in_order) + _repeats(repeats) + _mixed(in_order)
    if _versions(runs, {}) != versions:
        remarks.append(
            "Several versions of a file of yours count as one, by --same-code or because an "
            "earlier release's digest cannot be compared."
        )
    return Results(runs, in_order, [*map(short, remarks + _without_effect(in_order))])


def _versions(
    runs: Sequence[StoredRun], same: Mapping[str, str]
) -> dict[tuple[StoredRun, str], dict[str, str]]:
    """Returns a setting `version` for each trial with a file of the user's own, such as its code
    or its initial weights, of which other trials had another version."""
    files = {}
    for run, (name, trial) in ((each, item) for each in runs for item in each.trials.items()):
        files[run, name] = {part: same.get(old, old) for part, old in trial.get("code", {}).items()}
        for setting, key in FILE_DIGESTS.items():
            files[run, name][trial["settings"][setting], trial["settings"]["model"]] = trial.get(
                key
            )
    counts = Counter(part for part, _ in {item for own in files.values() for item in own.items()})
    digests = {
        k: [d[:6] for part, d in own.items() if counts[part] > 1] for k, own in files.items()
    }
    return {k: {"version": "+".join(dict.fromkeys(each))} for k, each in digests.items() if each}


def _data_names(runs: Sequence[StoredRun]) -> list[str]:
    """Data is the same if its pixels are, whatever its path."""
    names: dict[str, str] = {}
    for run in runs:
        fingerprint = run.manifest["data"]["fingerprint"]
        path = next(iter(run.trials.values()))["settings"]["data"]
        name = Path(path).name or path
        unique = f"{name} ({fingerprint[:8]})" if name in names.values() else name
        names.setdefault(fingerprint, unique)
    return [names[run.manifest["data"]["fingerprint"]] for run in runs]


def _remarks(runs: Sequence[StoredRun], configs: Sequence[Configuration]) -> list[str]:
    noted, failed, stopped, unfinished = defaultdict(list), [], [], []
    outcomes = (outcome for config in configs for outcome in config.by_seed.values())
    for outcome in {(o.run, o.trial): o for o in outcomes}.values():
        name = f"{outcome.run.name}/{outcome.trial}" if len(runs) > 1 else outcome.trial
        run = outcome.run
        trial, result = run.manifest["trials"][outcome.trial], run.tested.get(outcome.trial)
        if outcome.result and pd.notna(outcome.result["notes"]):
            noted[outcome.result["notes"]].append(name)
        if result and result.answers(trial):  # Or it stands until a resume has replaced it.
            continue
        if trial["status"] == "failed":
            failed.append(f"Failed: {name}: {trial.get('cause')}")
        elif trial["status"] == "stopped":
            stopped.append(name)
        else:
            unfinished.append(name)
    left_out = (f"Left out: {each['cause']}." for r in runs for each in r.manifest["left_out"])
    said = (note for run in runs for note in run.manifest["data"]["notes"])
    # A file's name may be a patient's.
    data_notes = (f"Note on the data: {note.partition(', such as ')[0]}." for note in said)
    return [
        *dict.fromkeys([*left_out, *data_notes]),
        *(f"Note on {_some(names)}: {note}." for note, names in noted.items()),
        *([f"Stopped early by ASHA, and so not tested: {_some(stopped)}"] if stopped else []),
        *failed,
        *([f"Unfinished: {_some(unfinished)}"] if unfinished else []),
    ]


def _mixed(configs: Sequence[Configuration]) -> list[str]:
    """A later release may have corrected a result, and devices round differently."""
    sources, versions = set(), defaultdict(set)
    for outcome in (outcome for config in configs for outcome in config.finished):
        trial = outcome.run.trials[outcome.trial]
        packages = trial.get("packages") or outcome.run.manifest["packages"]
        release = packages["fedrbn-ray"]
        if SOURCE in packages:
            versions[f"the code of fedrbn-ray {release}"].add(packages[SOURCE])
        for actor in trial.get("actors", [])[:1]:
            sources.add(f"fedrbn-ray {release} on {actor['device']}")
    origins = [" and ".join(sorted(sources))] if len(sources) > 1 else []
    for name, digests in versions.items():
        if len(digests) > 1:
            origins.append(f"{len(digests)} versions of {name}")
    remarks = [f"These results come from {origin}." for origin in origins]
    if any(config.settings.get("version") for config in configs):
        remarks.append("A file of yours has several versions, which only --same-code averages.")
    return remarks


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
