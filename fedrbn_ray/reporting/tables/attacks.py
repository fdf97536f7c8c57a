"""Tables with a row for each method, and a column for each attack or corruption."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from fedrbn_ray.config.wording import attack_text
from fedrbn_ray.reporting.corruptions import corruptions_text
from fedrbn_ray.reporting.labels import (
    WORST_RA,
    at_text,
    attack_warnings,
    caveats,
    method_name,
    variant_names,
)
from fedrbn_ray.reporting.results import Configuration, Spread
from fedrbn_ray.reporting.tables.published import departures, protocol
from fedrbn_ray.reporting.tables.table import Entry, Number, Table, config_score
from fedrbn_ray.utils.grouping import grouped

_STEP = "(step 0.25ε) at ε=8/255"
_CLEAN, _WORST = "clean", "worst RA"
_SFAT_COLUMNS = (
    _CLEAN,
    "FGSM at ε=8/255",
    f"PGD-20 {_STEP}",
    f"CW-30 {_STEP}",
    "AutoAttack at ε=8/255",
)
# Zhu et al., "Combating Exacerbated Heterogeneity for Robust Models in Federated Learning", 2023.
_SFAT = {"fatavg": (58.13, 40.06, 32.56, 30.88, 29.17), "sfat": (63.36, 44.82, 37.14, 33.39, 31.66)}
_CIFAR10 = [
    "airplane",
    "automobile",
    "bird",
    "cat",
    "deer",
    "dog",
    "frog",
    "horse",
    "ship",
    "truck",
]


def attack_table(study: Sequence[Configuration]) -> Table | None:
    scores = {config: _scores(config) for config in study if config.finished}
    columns = list(dict.fromkeys(name for each in scores.values() for name in each))
    if len({*columns} - {_WORST}) < 3:  # The summary has as much.
        return None
    names, seeds = variant_names(study), max(len(config.finished) for config in study)
    rows: list[list[Entry]] = []
    notes = ["Test accuracy in percent.", *[WORST_RA] * (_WORST in columns)]
    notes += [*attack_warnings(study), *caveats(study)]
    for config, found in scores.items():
        ours = [config_score(config, Spread.of(found.get(name, [])), seeds) for name in columns]
        rows.append([names[config], at_text(config), "ours", *ours])
        if (method := config.settings["method"]) in _SFAT and _follows_sfat(config):
            theirs = dict(zip(_SFAT_COLUMNS, _SFAT[method], strict=True))
            figures = [Number(f"{theirs[n]}", theirs[n]) if n in theirs else None for n in columns]
            rows.append([method_name(method), at_text(config), "published", *figures])
            notes.append(
                "Published: Zhu et al., ICLR 2023, whose code trains on all 50,000 images and "
                "chooses its round on the test set. We choose it on 1,000 that we hold out."
            )
    header = ["method", "users", "source", *(name.replace(" at ε=", ", ε=") for name in columns)]
    return Table("Accuracy by attack", header, rows, notes=[*dict.fromkeys(notes)], labels=3)


def corruption_table(study: Sequence[Configuration]) -> Table | None:
    """Each corruption, as the mean over its severities."""
    names, seeds = variant_names(study), max(len(config.finished) for config in study)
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
        [names[c], at_text(c), n, *(config_score(c, Spread.of(each[t]), seeds, n) for t in texts)]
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
    """By attack, with a number for each seed that met it."""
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


def _follows_sfat(config: Configuration) -> bool:
    data = config.classes, len(config.domains), config.smallest_pool, config.test_images
    theirs = protocol(preset="cifar10-sfat", method=config.settings["method"])
    own = {"method.k": 1, "method.local_bn": False}
    return data == (_CIFAR10, 1, 50_000, 10_000) and not any(departures([config], theirs | own))
