"""Tables of what `evaluate` found, with a row or a column for each attack or corruption."""

from collections import defaultdict
from collections.abc import Sequence
from math import nan
from statistics import fmean
from typing import Any

from fedrbn_ray.config.wording import attack_text
from fedrbn_ray.reporting.configurations import (
    Configuration,
    SeedResult,
    Spread,
    most_seeds,
)
from fedrbn_ray.reporting.corruptions import corruptions_text
from fedrbn_ray.reporting.labels import (
    WORST_RA,
    at_text,
    attack_warnings,
    caveats,
    method_name,
    setting_labels,
    shown_settings,
    variant_names,
)
from fedrbn_ray.reporting.tables.published import SFAT_NOTE, sfat_figures
from fedrbn_ray.reporting.tables.table import Entry, Number, Table, score
from fedrbn_ray.utils.grouping import grouped

_CLEAN, _WORST = "clean", "worst RA"


def evaluation_table(study: Sequence[Configuration]) -> Table | None:
    """Returns what `evaluate` found, with a row for every configuration and attack."""
    shown, seeds = shown_settings(study), most_seeds(study)
    more = ["unseen_ra"] if any(config.unseen_users for config in study) else []
    rows, numbers = [], dict[str, str]()
    for config in study:
        by_attack: dict[tuple[str, str], dict[SeedResult, Any]] = {}
        for outcome in config.finished:
            for text, row in outcome.evaluations:
                by_attack.setdefault((text, row["test_samples"]), {})[outcome] = row
        for attack, found in by_attack.items():
            spreads = [Spread.of([r[s] for r in found.values()]) for s in ("ra", "sa", "worst_ra")]
            first, *others = {row["worst_of"] for row in found.values()}
            of = None if others or not first else numbers.setdefault(first, f"({len(numbers) + 1})")
            ra, sa = (score(config, spread, seeds, attack) for spread in spreads[:2])
            worst = score(config, spreads[2], seeds, attack, of) if of else None
            unseen = (Spread.of([r.get(name, nan) for r in found.values()]) for name in more)
            last = (score(config, spread, seeds, attack) for spread in unseen)
            rows.append([*setting_labels(config, shown), *attack, ra, sa, worst, of, *last])
    if not rows:
        return None
    sets = " ".join(f"{number} {attacks}." for attacks, number in numbers.items())
    key = "Worst RA: images that are right and survive a whole set of attacks, if all seeds met it"
    notes = [f"Test accuracy in percent. {key}. {sets}", *attack_warnings(study)]
    title = "Other attacks, on the models from"
    header = [*shown, "attack", "images a user", "RA", "SA", "worst RA", "of"]
    header += ["unseen RA" for _ in more]
    return Table(title, header, rows, notes=notes + caveats(study), labels=len(shown) + 1)


def attack_table(study: Sequence[Configuration]) -> Table | None:
    scores = {config: _scores(config) for config in study if config.finished}
    columns = list(dict.fromkeys(name for each in scores.values() for name in each))
    if len({*columns} - {_WORST}) < 3:  # The summary has as much.
        return None
    names, seeds = variant_names(study), most_seeds(study)
    rows: list[list[Entry]] = []
    notes = ["Test accuracy in percent.", *[WORST_RA] * (_WORST in columns)]
    notes += [*attack_warnings(study), *caveats(study)]
    for config, found in scores.items():
        ours = [score(config, Spread.of(found.get(name, [])), seeds) for name in columns]
        rows.append([names[config], at_text(config), "ours", *ours])
        if theirs := sfat_figures(config):
            figures = [Number(f"{theirs[n]}", theirs[n]) if n in theirs else None for n in columns]
            method = method_name(config.settings["method"])
            rows.append([method, at_text(config), "published", *figures])
            notes.append(SFAT_NOTE)
    header = ["method", "users", "source", *(name.replace(" at ε=", ", ε=") for name in columns)]
    return Table("Accuracy by attack", header, rows, notes=[*dict.fromkeys(notes)], labels=3)


def corruption_table(study: Sequence[Configuration]) -> Table | None:
    """Returns a table with a column for each corruption, as the mean over its severities."""
    names, seeds = variant_names(study), most_seeds(study)
    found: dict[tuple[Configuration, str], dict[str, list[float]]] = {}
    for config in study:
        for seed in config.finished:
            rows = [row for row in seed.evaluated if row["attack"] == "corruptions"]
            for sample in grouped(rows, lambda row: row["test_samples"]):
                by_text = found.setdefault((config, sample[0]["test_samples"]), defaultdict(list))
                by_text["clean"].append(sample[0]["sa"])
                kinds = grouped(sample, lambda row: row["corruption"])
                for same in [*kinds, sample] if len(kinds) > 1 else kinds:
                    by_text[corruptions_text(same)].append(fmean(row["ra"] for row in same))
    if not (texts := list(dict.fromkeys(text for each in found.values() for text in each))):
        return None
    body = [
        [names[c], at_text(c), n, *(score(c, Spread.of(each[t]), seeds, n) for t in texts)]
        for (c, n), each in found.items()
    ]
    header = ["method", "users", "images a user", *["accuracy"] * len(texts)]
    notes = [
        "Test accuracy in percent, as the mean over severities. These are ImageNet-C's, which "
        "are harsher on small images than CIFAR-10-C's.",
        *caveats(study),
    ]
    groups = [("", 3), *((text, 1) for text in texts)]
    return Table(
        "Accuracy by corruption, of the models from", header, body, groups, notes, labels=3
    )


def _scores(config: Configuration) -> dict[str, list[float]]:
    """Returns the accuracies by attack, with a number for each seed that it ran on."""
    own = config.attack.row() | {"attack_start": config.attack.start}
    found: dict[str, list[float]] = defaultdict(list)
    for outcome in config.finished:
        result = outcome.result
        scores = {_CLEAN: result["sa"], attack_text(result | own): result["ra"]}
        scores |= {_WORST: result["worst_ra"]} if config.spread("worst_ra") else {}
        for text, row in outcome.evaluations:
            sample = (
                "" if row["test_samples"] == "all" else f", {row['test_samples']} images a user"
            )
            scores.setdefault(text + sample, row["ra"])
        for name, value in scores.items():
            found[name].append(value)
    return found
