"""The paper's figures (`published.csv`, from Hong et al.), and how its setting differs."""

from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from fedrbn_ray._data.benchmarks import DOMAINS, benchmark_of
from fedrbn_ray._data.listing import DIGITS
from fedrbn_ray._reports.cells import AT_SETTING, Cell
from fedrbn_ray._reports.labels import value_text
from fedrbn_ray._settings.resolve import resolve

TITLES = {"digits": "Digits", "domainnet": "DomainNet"}
_PAPER_SEEDS, _PAPER_CLASSES = 3, 10
_TWENTY_PERCENT = (
    " Its 20% may have had AT users in three domains only, as its first figure suggests."
)


class Row(NamedTuple):
    """A row of one of the paper's tables."""

    method: str
    lambda_: float | None
    test_bn: str | None


def benchmark_for(cell: Cell) -> str:
    """The cell's own benchmark, or else the nearer one."""
    digits = tuple(cell.classes) == DIGITS
    return benchmark_of(cell.domains) or ("digits" if digits else "domainnet")


def column_of(cell: Cell) -> str | None:
    """Which of the paper's three AT settings this is: `all`, `20%` or `first`."""
    columns = {(1, cell.domains[0]): "first", (1, "all"): "all", (0.2, "all"): "20%"}
    return columns.get(cell.values(AT_SETTING))


def row_of(cell: Cell) -> Row:
    method, lambda_, bn, weights = cell.values(("method", "lambda", "test_bn", "weights"))
    return Row(method, lambda_, "adv-uniform" if (bn, weights) == ("adv", "uniform") else bn)


@cache
def published(table: str, benchmark: str) -> dict[Row, dict[str, Any]]:
    """By row and then by column, in the paper's order."""
    frame = pd.read_csv(Path(__file__).with_name("published.csv"), dtype=str, keep_default_na=False)
    rows: dict[Row, dict[str, Any]] = {}
    for line in frame[(frame["table"] == table) & (frame["dataset"] == benchmark)].to_dict(
        "records"
    ):
        dual = line["method"] in ("fedrbn", "fatavg-dbn")
        bn = "adv-uniform" if line["weights"] == "uniform" else line["test_bn"] or "adv"
        row = Row(
            line["method"], float(line["lambda"]) if line["lambda"] else None, bn if dual else None
        )
        column = line["at_users"] if line["at_users"] in ("all", "20%") else "first"
        rows.setdefault(row, {})[column] = line
    return rows


def comparison_note(cells: Sequence[Cell]) -> str:
    benchmark = benchmark_for(cells[0])
    differences = "; ".join(_differences(cells, benchmark))
    return (
        f"Published: Hong et al., AAAI 2023, on {TITLES[benchmark]}, where {DOMAINS[benchmark][0]} "
        "is the single AT domain. "
        + (f"The settings differ, ours first: {differences}. " if differences else "")
        + "The paper also chose its round by another validation score, and its code departs from "
        "fedrbn-ray in other ways, which the latter's manual lists."
        + _TWENTY_PERCENT
        * (benchmark == "digits" and "20%" in map(column_of, cells))
    )


def _differences(cells: Sequence[Cell], benchmark: str) -> Iterator[str]:
    if cells[0].domains != list(DOMAINS[benchmark]):
        yield f"domains {', '.join(cells[0].domains)} vs {', '.join(DOMAINS[benchmark])}"
    paper = resolve({"preset": benchmark, "threat_model": "released"})[1][0].model_dump()
    if len(cells[0].classes) != _PAPER_CLASSES:
        yield f"classes {len(cells[0].classes)} vs {_PAPER_CLASSES}"
    if cells[0].smallest_pool < paper["pool_images"]:
        yield f"smallest domain's pool {cells[0].smallest_pool} vs {paper['pool_images']}"
    in_the_table = {"data", "seed", *AT_SETTING, "method", "lambda", "test_bn"}
    if paper["normalize"] == "none" and all(c.settings["normalize"] == "none" for c in cells):
        in_the_table.add("threat_model")  # The two are the same on unscaled images.
    for name, theirs in paper.items():
        ours = [] if name in in_the_table else [cell.settings[name] for cell in cells]
        if set(ours) - {None, theirs}:
            texts = (value_text(name, value) for value in dict.fromkeys(ours) if value is not None)
            yield f"{name} {' or '.join(texts)} vs {value_text(name, theirs)}"
    if (seeds := max(len(cell.finished) for cell in cells)) != _PAPER_SEEDS:
        yield f"seeds {seeds} vs {_PAPER_SEEDS}"
