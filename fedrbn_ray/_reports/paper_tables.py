"""The paper's two tables, with its own figures under ours."""

from collections.abc import Callable, Sequence
from typing import Any

from fedrbn_ray._reports.cells import AT_SETTING, Cell, grouped, varied
from fedrbn_ray._reports.formats import Entry, Number, Table, score
from fedrbn_ray._reports.labels import (
    at_text,
    setting_texts,
    threat_notes,
    value_text,
    variant_names,
)
from fedrbn_ray._reports.published import (
    benchmark_for,
    column_of,
    comparison_note,
    published,
    row_of,
)

_TEST_BNS = {"clean": ["clean", "-"], "adv-uniform": ["adv", "uniform"], "adv": ["adv"]}


def benchmark_table(study: Sequence[Cell]) -> Table | None:
    """Table 2. FedRob has a row even where the paper gives it none."""
    cells = [c for c in study if column_of(c) and c.settings["test_bn"] in (None, "adv")]
    names = variant_names(cells)
    return _table("benchmark", "Benchmark", cells, ["method"], lambda cell: [names[cell]])


def ablation_table(study: Sequence[Cell]) -> Table | None:
    """Table 1, wherever FedRBN was tested with more than its usual BN."""
    cells = [cell for cell in study if column_of(cell) and cell.settings["method"] == "fedrbn"]
    if all(cell.settings["test_bn"] == "adv" for cell in cells):
        return None
    others = set(varied(cells)) - {"lambda", "test_bn", *AT_SETTING}

    def labels(cell: Cell) -> list[str]:
        lambda_, bn, weights = cell.values(("lambda", "test_bn", "weights"))
        name = " ".join([value_text("lambda", lambda_), *setting_texts(cell, others)])
        return [name, *[*_TEST_BNS[bn], weights][:2]]

    return _table("ablation", "Ablation", cells, ["λ", "test BN", "weights"], labels)


def _table(
    kind: str,
    title: str,
    cells: Sequence[Cell],
    header: list[str],
    labels: Callable[[Cell], list[str]],
) -> Table | None:
    if not any(cell.finished for cell in cells):
        return None
    theirs = published(kind, benchmark_for(cells[0]))
    measures = ["RA", "SA", "T"] if kind == "benchmark" else ["RA", "SA"]
    headings = {"all": "All", "20%": "20%", "first": cells[0].domains[0]}
    columns = [column for column in headings if any(column_of(cell) == column for cell in cells)]
    seeds = max(len(cell.finished) for cell in cells)
    order = {row: place for place, row in enumerate(theirs)}

    rows: list[list[Entry]] = []
    in_order = sorted(cells, key=lambda cell: order.get(row_of(cell), len(order)))
    for same_row in grouped(in_order, lambda cell: tuple(labels(cell))):
        by_column = {column_of(cell): cell for cell in same_row}
        ours = [_ours(by_column.get(column), m, seeds) for column in columns for m in measures]
        rows.append([*labels(same_row[0]), "ours", *ours])
        if lines := theirs.get(row_of(same_row[0])):
            figures = [_theirs(lines[column], m) for column in columns for m in measures]
            rows.append([*labels(same_row[0]), "published", *figures])

    spread = (
        f", as the mean ± standard deviation over {seeds} seeds" if seeds > 1 else ", of one seed"
    )
    notes = [f"RA, SA: test accuracy in percent, attacked and clean{spread}."]
    if "T" in measures:
        notes.append("T: 1e12 MACs a round, counted as the paper does.")
    for column in columns:
        who = dict.fromkeys(at_text(cell) for cell in cells if column_of(cell) == column)
        notes.append(f"{headings[column]}: {' or '.join(who)}.")
    run = {(row_of(cell), column_of(cell)) for cell in cells if cell.finished}
    if absent := sum((row, column) not in run for row in theirs for column in headings):
        notes.append(f"{absent} of the paper's {3 * len(theirs)} entries have no result of ours.")
    return Table(
        title,
        [*header, "source", *measures * len(columns)],
        rows,
        [("", len(header) + 1), *((headings[column], len(measures)) for column in columns)],
        [*notes, comparison_note(cells), *threat_notes(cells)],
        labels=len(header) + 1,
    )


def _ours(cell: Cell | None, measure: str, seeds: int) -> Entry:
    if cell and measure != "T":
        return score(cell.spread(measure.lower()), seeds)
    if not (cell and (macs := cell.spread("paper_macs"))):
        return None
    tera = macs.mean / 1e12
    return Number(f"{tera:.1f}" if tera >= 1 else f"{tera:#.2g}", tera)


def _theirs(line: dict[str, Any], measure: str) -> Entry:
    text = line["tera_macs" if measure == "T" else measure.lower()]
    return Number(text, float(text))
