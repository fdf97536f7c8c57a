"""The results of several runs, gathered so that nothing but seeds is ever averaged."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from fedrbn_ray.reporting.choosing import Pairs, give_names, kept
from fedrbn_ray.reporting.configurations import Configuration, SeedResult
from fedrbn_ray.reporting.remarks import remarks
from fedrbn_ray.runs.layout import FILE_DIGESTS
from fedrbn_ray.runs.reader import StoredRun
from fedrbn_ray.utils.files import expanded
from fedrbn_ray.utils.grouping import grouped
from fedrbn_ray.utils.paths import ShortPaths


class Options(NamedTuple):
    """The flags of `report`."""

    name: Pairs = ()
    compare: Pairs = ()
    same_code: bool = False
    where: Sequence[str] = ()
    rows: str = ""
    columns: str = ""


@dataclass(eq=False)
class Results:
    runs: list[StoredRun]
    configs: list[Configuration]
    remarks: list[str]  # What is missing, and what is not as it seems.
    options: Options

    @property
    def settings(self) -> list[list[Configuration]]:
        return grouped(self.configs, lambda config: config.setting)

    @property
    def studies(self) -> list[list[Configuration]]:
        return grouped(self.configs, lambda config: config.study)


def gather(folders: Sequence[str | Path], *given: Any, **named: Any) -> Results:
    """Takes the fields of `Options` after the folders."""
    options = Options(*given, **named)
    distinct = {f if "://" in str(f) else expanded(f).resolve(): f for f in folders}
    runs = [StoredRun(folder) for folder in distinct.values()]
    versions, by_settings = _Versions(runs, options.same_code), dict[Hashable, Configuration]()
    repeats: list[tuple[SeedResult, SeedResult]] = []
    for run, data in zip(runs, _data_names(runs), strict=True):
        for settings, outcome in _points(run):
            seed, trial = settings.pop("seed"), outcome.entry
            settings["data"] = data
            if digests := versions.of(trial):
                settings["version"] = "+".join(dict.fromkeys(d[:6] for d in digests.values()))
            users = trial["users"], trial["at_users"], trial["unseen_users"]
            config = Configuration(settings, run.manifest["data"], digests, *users)
            config = by_settings.setdefault(frozenset(settings.items()), config)
            first = config.by_seed.setdefault(seed, outcome)
            if outcome.result and not first.result:
                config.by_seed[seed] = outcome
            elif outcome.result and first is not outcome:
                repeats.append((first, outcome))
    configs = list(by_settings.values())
    names = dict.fromkeys(name for config in configs for name in config.settings)
    stored = [value for r in runs for t in r.trials.values() for value in t["settings"].values()]
    short = ShortPaths([*stored, *(run.manifest.get("directory") for run in runs)])
    for config in configs:  # Methods have settings of their own.
        config.settings = names | short.within(config.settings)
    wanted = kept(configs, options.where)
    give_names(configs, options.name)  # A name may be that of a row which is not wanted.
    shown = [config for config in configs if config in wanted]
    said = remarks(runs, shown, repeats, versions.merged)
    if len(shown) < len(configs):
        said.insert(0, f"{len(shown)} of {len(configs)} rows, by {', '.join(options.where)}.")
    return Results(runs, shown, [*map(short, said)], options)


def _points(run: StoredRun) -> Iterator[tuple[dict[str, Any], SeedResult]]:
    """Yields the settings of each point of the run's space, with what its trial gave."""
    rows: list[Any] = run.results.fillna({"test_bn": ""}).to_dict("records")
    results = {(row["trial"], row["test_bn"] or None): row for row in rows}
    for name, trial in run.trials.items():
        for point in trial["points"]:
            bn = point["test_bn"]
            yield dict(point["settings"]), SeedResult(run, name, bn, results.get((name, bn), {}))


class _Versions:
    """The versions of the user's own files, such as their code or their initial weights."""

    def __init__(self, runs: Sequence[StoredRun], same_code: bool) -> None:
        same = {old: new for run in runs for old, new in run.manifest.get("same_code", {}).items()}
        # By file, the digest that each of its stored ones counts as.
        self._counted: dict[Hashable, dict[str, str]] = defaultdict(dict)
        for trial in (trial for run in runs for trial in run.trials.values()):
            for file, digest in _digests(trial).items():
                self._counted[file][digest] = "" if same_code else same.get(digest, digest)
        self.merged = any(len({*each.values()}) < len(each) for each in self._counted.values())

    def of(self, trial: Mapping[str, Any]) -> dict[Hashable, str]:
        """Returns the digests of those of its files that other trials had in another version."""
        return {
            file: self._counted[file][digest]
            for file, digest in _digests(trial).items()
            if len({*self._counted[file].values()}) > 1
        }


def _digests(trial: Mapping[str, Any]) -> dict[Hashable, str]:
    settings = trial["settings"]
    files = {(settings[name], settings["model"]): trial.get(k) for name, k in FILE_DIGESTS.items()}
    return {file: digest for file, digest in (trial.get("code", {}) | files).items() if digest}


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
