"""The paper's figures (`published.csv`, from Hong et al.), and how its setting differs."""

from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from fedrbn_ray.config.catalogue import DOMAINS, benchmark_of
from fedrbn_ray.config.domains import to_column
from fedrbn_ray.config.request import resolve
from fedrbn_ray.config.wording import value_text
from fedrbn_ray.datasets.listing import DIGITS
from fedrbn_ray.reporting.results import AT_SETTING, Configuration

TITLES = {"digits": "Digits", "domainnet": "DomainNet"}
_PAPER_SEEDS, _PAPER_CLASSES = 3, 10


class Row(NamedTuple):
    """A row of one of the paper's tables."""

    method: str
    lambda_: float | None
    test_bn: str | None


def benchmark_for(config: Configuration) -> str:
    """The configuration's own benchmark, or else the nearer one."""
    digits = tuple(config.classes) == DIGITS
    return benchmark_of(config.domains) or ("digits" if digits else "domainnet")


def column_of(config: Configuration) -> str | None:
    """Which of the paper's three AT settings this is: `all`, `20%` or `first`."""
    first = to_column(config.domains[:1], config.domains)
    columns = {(1, first): "first", (1, "all"): "all", (0.2, "all"): "20%"}
    return columns.get(config.values(AT_SETTING))


def row_of(config: Configuration) -> Row:
    method, lambda_, bn, weights = config.values(("method", "lambda", "test_bn", "weights"))
    return Row(method, lambda_, "adv-uniform" if (bn, weights) == ("adv", "uniform") else bn)


@cache
def published(table: str, benchmark: str) -> dict[Row, dict[str, Any]]:
    """By row and then by column, in the paper's order."""
    frame = pd.read_csv(Path(__file__).with_name("published.csv"), dtype=str, keep_default_na=False)
    frame = frame[(frame["table"] == table) & (frame["dataset"] == benchmark)]
    rows: dict[Row, dict[str, Any]] = {}
    for line in frame.to_dict("records"):
        dual = line["method"] in ("fedrbn", "fatavg-dbn")
        bn = "adv-uniform" if line["weights"] == "uniform" else line["test_bn"] or "adv"
        lambda_ = float(line["lambda"]) if line["lambda"] else None
        row = Row(line["method"], lambda_, bn if dual else None)
        column = line["at_users"] if line["at_users"] in ("all", "20%") else "first"
        rows.setdefault(row, {})[column] = line
    return rows


def comparison_note(configs: Sequence[Configuration]) -> str:
    benchmark = benchmark_for(configs[0])
    differences = "; ".join(_differences(configs, benchmark))
    caveat = " Its 20% may have had AT users in three domains only, as its first figure suggests."
    return (
        f"Published: Hong et al., AAAI 2023, on {TITLES[benchmark]}, where {DOMAINS[benchmark][0]} "
        "is the single AT domain. "
        + (f"The settings differ, ours first: {differences}. " if differences else "")
        + "The paper also chose its round by another validation score, and its code departs from "
        "fedrbn-ray in other ways, which the latter's manual lists."
        + (caveat if benchmark == "digits" and "20%" in map(column_of, configs) else "")
    )


def _differences(configs: Sequence[Configuration], benchmark: str) -> Iterator[str]:
    if configs[0].domains != list(DOMAINS[benchmark]):
        yield f"domains {', '.join(configs[0].domains)} vs {', '.join(DOMAINS[benchmark])}"
    paper = resolve({"preset": benchmark, "threat_model": "released"})[1][0].model_dump()
    if len(configs[0].classes) != _PAPER_CLASSES:
        yield f"classes {len(configs[0].classes)} vs {_PAPER_CLASSES}"
    if configs[0].smallest_pool < paper["pool_images"]:
        yield f"smallest domain's pool {configs[0].smallest_pool} vs {paper['pool_images']}"
    in_the_table = {"data", "seed", *AT_SETTING, "method", "lambda", "test_bn"}
    if paper["normalize"] == "none" and all(c.settings["normalize"] == "none" for c in configs):
        in_the_table.add("threat_model")  # The two are the same on unscaled images.
    for name, theirs in paper.items():
        ours = [] if name in in_the_table else [config.settings[name] for config in configs]
        if set(ours) - {None, theirs}:
            texts = (value_text(name, value) for value in dict.fromkeys(ours) if value is not None)
            yield f"{name} {' or '.join(texts)} vs {value_text(name, theirs)}"
    if (seeds := max(len(config.finished) for config in configs)) != _PAPER_SEEDS:
        yield f"seeds {seeds} vs {_PAPER_SEEDS}"
