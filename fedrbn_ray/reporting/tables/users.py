"""Tables of who has which score: AT, ST and unseen users, each domain, and the worst off."""

from collections.abc import Callable, Sequence
from itertools import product
from statistics import fmean

import pandas as pd

from fedrbn_ray.reporting.configurations import (
    Configuration,
    Spread,
    finished,
    measures,
    most_seeds,
    over_unseen_domains,
)
from fedrbn_ray.reporting.labels import (
    ROLES,
    at_text_over,
    caveats,
    setting_labels,
    shown_settings,
    unseen_domains,
    variant_names,
)
from fedrbn_ray.reporting.tables.table import Entry, Table, score

_Part = Callable[[pd.DataFrame, str], float]


def _role(role: str) -> _Part:
    return lambda users, column: users[column][users["role"] == role].mean()


_PARTS: dict[str, _Part] = {
    "mean": lambda users, column: users[column].mean(),
    "AT": _role("AT"),
    "ST": _role("ST"),
    "worst domain": lambda users, column: users.groupby("domain")[column].mean().min(),
    "worst user": lambda users, column: users[column].min(),
}


def user_table(study: Sequence[Configuration]) -> Table | None:
    if not (configs := finished(study)):
        return None
    seeds, rows, shown = most_seeds(configs), [], measures(configs)
    unseen = ["unseen"] if any(config.unseen_users for config in configs) else []
    all_labels = _labels([[config] for config in configs], variant_names(study))
    for config, labels in zip(configs, all_labels, strict=True):
        row: list[Entry] = [*labels]
        for column in shown:
            users = [seed.scored_users for seed in config.finished if column in seed.users]
            spreads = [
                None
                if config.has_metric(column) and "worst" in name  # Its lowest, or its highest?
                else config.spread_of(column, (part(each, column) for each in users))
                for name, part in _PARTS.items()
            ]
            spreads += [config.spread(f"unseen_{column}") for _ in unseen]
            row += [score(config, spread, seeds) for spread in spreads]
        rows.append(row)
    parts = [*_PARTS, *unseen]
    header = ["method", "users"][: len(labels)]
    groups = [("", len(header)), *((text, len(parts)) for text in shown.values())]
    notes = [
        "Test accuracy in percent. The worst domain and user are those of each seed, among the "
        "users who train. On few test images, the worst user is partly the unluckiest.",
        *caveats(study),
    ]
    return Table(
        "Accuracy by kind of user", header + len(shown) * parts, rows, groups, notes, len(header)
    )


def _labels(
    sides: Sequence[Sequence[Configuration]], names: dict[Configuration, str]
) -> list[list[str]]:
    differ = len({at_text_over(side) for side in sides}) > 1
    return [[names[side[0]], at_text_over(side)][: 1 + differ] for side in sides]


def unseen_table(setting: Sequence[Configuration]) -> Table | None:
    """Returns the unseen users' scores, by the domains left out and then for all other domains."""
    if not (configs := [c for c in setting if c.finished and c.unseen_users]):
        return None
    turns = [*dict.fromkeys(c.settings["unseen_domains"] for c in configs if unseen_domains(c))]
    mean, held_out = len(turns) > 1, any(config.settings["unseen_ratio"] for config in configs)
    sides = over_unseen_domains(configs)
    labels = _labels(sides, variant_names(configs, besides=["unseen_domains"]))
    seeds, rows, shown = most_seeds(configs), [], measures(configs)
    for side, label in zip(sides, labels, strict=True):
        own = [[c for c in side if c.settings["unseen_domains"] == turn] for turn in turns]
        whole = [each[0] for each in own] if all(own) else []
        columns = [(each, True) for each in ([*own, whole] if mean else own)]
        columns += [(whole if unseen_domains(side[0]) else side, False)] if held_out else []
        scores = (
            score(each[0], _unseen_mean(each, left_out, name), seeds) if each else None
            for (each, left_out), name in product(columns, shown)
        )
        rows.append([*label, *scores])
    header = ["method", "users"][: len(labels[0])]
    headings = [*turns, *(["mean"] if mean else []), *(["training domains"] if held_out else [])]
    groups = [("", len(header)), *((heading, len(shown)) for heading in headings)]
    notes = ["Test accuracy in percent of the users who never trained, by their domain."]
    names = header + [*shown.values()] * len(headings)
    return Table("Unseen users", names, rows, groups, notes + caveats(configs), len(header))


def _unseen_mean(side: Sequence[Configuration], left_out: bool, column: str) -> Spread | None:
    """Returns the spread of the unseen users within the domains that were left out, or outside
    them, over the seeds that all of the configurations have."""

    def mean(config: Configuration, users: pd.DataFrame) -> float:
        there = users["domain"].isin(unseen_domains(config)) == left_out
        return float(
            users[there & (users["role"] == "unseen")].reindex(columns=[column])[column].mean()
        )

    scores = [{n: mean(c, s.users) for n, s in c.by_seed.items() if s.result} for c in side]
    common = (seed for seed in scores[0] if all(seed in each for each in scores))
    return Spread.of(
        [fmean(each[seed] for each in scores) for seed in common], side[0].has_metric(column)
    )


def domain_table(study: Sequence[Configuration]) -> Table | None:
    shown, domains = shown_settings(study), study[0].domains
    scored = measures(study)
    seeds = most_seeds(study)
    rows: list[list[Entry]] = []
    for config in study:
        for role in ROLES:
            spreads = [config.role_spread(d, role, name) for d in domains for name in scored]
            if any(spreads):
                scores = (score(config, spread, seeds, role) for spread in spreads)
                rows.append([*setting_labels(config, shown), role, *scores])
    if not rows:
        return None
    title = "AT users beside ST users, by domain"
    header = [*shown, "users", *[*scored.values()] * len(domains)]
    groups = [("", len(shown) + 1), *((domain, len(scored)) for domain in domains)]
    notes = ["Test accuracy in percent. A dash: the domain has no such user.", *caveats(study)]
    if any(config.malicious for config in study):
        notes.append("The malicious users' own rows are for comparison, and count in no score.")
    return Table(title, header, rows, groups, notes, labels=len(shown) + 1)
