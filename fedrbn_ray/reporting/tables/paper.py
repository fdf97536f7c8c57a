"""The paper's two tables, with its own figures under those of ours that follow its protocol."""

from collections.abc import Callable, Sequence
from math import inf
from typing import Any

from fedrbn_ray.config.catalogue import benchmark_of
from fedrbn_ray.reporting.configurations import (
    AT_SETTING,
    Configuration,
    measures,
    most_seeds,
    varied,
)
from fedrbn_ray.reporting.labels import (
    WORST_RA,
    at_share,
    at_text,
    caveats,
    method_name,
    setting_texts,
    variant_names,
)
from fedrbn_ray.reporting.tables import published as paper
from fedrbn_ray.reporting.tables.published import Row, column_of, row_of
from fedrbn_ray.reporting.tables.table import Entry, Number, Table, score
from fedrbn_ray.utils.grouping import grouped

_Labels = Callable[[Row, list[str]], list[str]]
_CONTROL = "fedrbn-own"


def benchmark_table(study: Sequence[Configuration]) -> Table | None:
    """Returns the paper's Table 2."""
    configs = [c for c in study if column_of(c) and c.settings["test_bn"] in (None, "adv")]

    def labels(row: Row, extra: list[str]) -> list[str]:
        lambda_ = [] if row.lambda_ is None else [f"λ={row.lambda_:g}"]
        return [" ".join([method_name(row.method), *lambda_, *extra])]

    return _table("benchmark", configs, ["method"], labels)


def ablation_table(study: Sequence[Configuration]) -> Table | None:
    """Returns the paper's Table 1, if FedRBN was tested with another BN or beside its control."""
    configs = [c for c in study if column_of(c) and c.settings["method"] in ("fedrbn", _CONTROL)]
    if all(c.values(("method", "test_bn")) == ("fedrbn", "adv") for c in configs):
        return None

    def labels(row: Row, extra: list[str]) -> list[str]:
        bn = {"clean": ["clean", "-"], "adv-uniform": ["adv", "uniform"], "adv": ["adv", "cosine"]}
        if row.method == _CONTROL:
            bn = {name: [f"own {bn[name][0]}", "no transfer"] for name in bn}
        return [" ".join([f"{row.lambda_:g}", *extra]), *bn[str(row.test_bn)]]

    return _table("ablation", configs, ["λ", "test BN", "weights"], labels)


def _table(
    kind: str, configs: Sequence[Configuration], header: list[str], labels: _Labels
) -> Table | None:
    if not any(config.finished for config in configs):
        return None
    # Any other data has the rows of Digits, for their order.
    theirs = paper.published(kind, benchmark_of(configs[0].domains) or "digits")
    shown = measures(configs) | ({"tera_macs": "T"} if kind == "benchmark" else {})
    headings = _headings(configs)
    columns = [column for column in headings if column in map(column_of, configs)]
    seeds = most_seeds(configs)
    order = {row: place for place, row in enumerate(theirs)}

    rows: list[list[Entry]] = []
    in_order = sorted(configs, key=lambda config: order.get(row_of(config), len(order)))
    in_order.sort(key=lambda config: config.name.place if config.name else inf)
    others = set(varied(configs)) - {*AT_SETTING, "method", "lambda", "test_bn"}
    for same_row in grouped(in_order, row_of):
        row, credited = row_of(same_row[0]), False
        for variant in grouped(same_row, lambda config: config.values([*others, "test_bn"])):
            by_column = {column_of(config): config for config in variant}
            ours = [_ours(by_column.get(column), m, seeds) for column in columns for m in shown]
            uniform = {"weights"} if variant[0].settings["weights"] == "uniform" else set()
            label = labels(row, setting_texts(variant[0], others | uniform))
            if variant[0].name and kind == "benchmark":
                label = [variant_names(configs)[variant[0]]]
            rows.append([*label, "ours", *ours])
            if (lines := theirs.get(row)) and not credited and paper.follows_the_paper(variant[0]):
                figures = [_theirs(lines[column], m) for column in columns for m in shown]
                rows.append([*labels(row, []), "published", *figures])
                credited = True

    over_seeds = f"as the mean ± standard deviation over {seeds} seeds"
    spread = over_seeds if seeds > 1 else "of one seed"
    notes = [f"RA, SA: test accuracy in percent, attacked and clean, {spread}."]
    if "worst_ra" in shown:
        notes.append(WORST_RA)
    if "tera_macs" in shown:
        notes.append("T: 1e12 MACs a round, counted as the paper does.")
    for column in columns:
        who = dict.fromkeys(at_text(config) for config in configs if column_of(config) == column)
        notes.append(f"{headings[column]}: {' or '.join(who)}.")
    run = {(row_of(config), column_of(config)) for config in configs if config.finished}
    absent = sum((row, column) not in run for row in theirs for column in headings)
    if absent and any(map(paper.follows_the_paper, configs)):
        notes.append(f"{absent} of the paper's {3 * len(theirs)} entries have no result of ours.")
    notes += [*paper.comparison_notes(configs), *caveats(configs)]
    groups = [("", len(header) + 1), *((headings[column], len(shown)) for column in columns)]
    names = [*header, "source", *[*shown.values()] * len(columns)]
    return Table(kind.capitalize(), names, rows, groups, notes, labels=len(header) + 1)


def _headings(configs: Sequence[Configuration]) -> dict[str, str]:
    shares = sorted({f"{at_share(config):.0%}" for config in configs if column_of(config) == "20%"})
    return {"all": "All", "20%": " or ".join(shares), "first": configs[0].domains[0]}


def _ours(config: Configuration | None, measure: str, seeds: int) -> Entry:
    if config and measure != "tera_macs":
        return score(config, config.spread(measure), seeds)
    if not (config and (macs := config.spread("paper_macs"))):
        return None
    tera = macs.mean / 1e12
    return Number(f"{tera:.1f}" if tera >= 1 else f"{tera:#.2g}", tera)


def _theirs(line: dict[str, Any], measure: str) -> Entry:
    return Number(line[measure], float(line[measure])) if measure in line else None
