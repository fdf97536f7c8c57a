"""The paper's two tables, with its own figures under ours."""

from collections.abc import Callable, Sequence
from typing import Any

from fedrbn_ray._data.benchmarks import DOMAINS
from fedrbn_ray._reports.cells import AT_SETTING, Cell, grouped, varied
from fedrbn_ray._reports.formats import Entry, Number, Table, score
from fedrbn_ray._reports.labels import (
    at_share,
    at_text,
    method_name,
    setting_texts,
    threat_notes,
)
from fedrbn_ray._reports.published import (
    Row,
    benchmark_for,
    column_of,
    comparison_note,
    published,
    row_of,
)


def benchmark_table(study: Sequence[Cell]) -> Table | None:
    """Table 2."""
    cells = [c for c in study if column_of(c) and c.settings["test_bn"] in (None, "adv")]

    def labels(row: Row, extra: list[str]) -> list[str]:
        lambda_ = [] if row.lambda_ is None else [f"λ={row.lambda_:g}"]
        return [" ".join([method_name(row.method), *lambda_, *extra])]

    return _table("benchmark", "Benchmark", cells, ["method"], labels)


def ablation_table(study: Sequence[Cell]) -> Table | None:
    """Table 1, wherever FedRBN was tested with more than its usual BN."""
    cells = [cell for cell in study if column_of(cell) and cell.settings["method"] == "fedrbn"]
    if all(cell.settings["test_bn"] == "adv" for cell in cells):
        return None

    def labels(row: Row, extra: list[str]) -> list[str]:
        bn = {"clean": ["clean", "-"], "adv-uniform": ["adv", "uniform"], "adv": ["adv", "cosine"]}
        return [" ".join([f"{row.lambda_:g}", *extra]), *bn[str(row.test_bn)]]

    return _table("ablation", "Ablation", cells, ["λ", "test BN", "weights"], labels)


def _table(
    kind: str,
    title: str,
    cells: Sequence[Cell],
    header: list[str],
    labels: Callable[[Row, list[str]], list[str]],
) -> Table | None:
    if not any(cell.finished for cell in cells):
        return None
    theirs = published(kind, benchmark_for(cells[0]))
    measures = ["RA", "SA", "T"] if kind == "benchmark" else ["RA", "SA"]
    headings = _headings(cells)
    columns = [column for column in headings if any(column_of(cell) == column for cell in cells)]
    seeds = max(len(cell.finished) for cell in cells)
    order = {row: place for place, row in enumerate(theirs)}

    rows: list[list[Entry]] = []
    in_order = sorted(cells, key=lambda cell: order.get(row_of(cell), len(order)))
    others = set(varied(cells)) - {*AT_SETTING, "method", "lambda", "test_bn"}
    for same_row in grouped(in_order, row_of):
        row = row_of(same_row[0])
        for variant in grouped(same_row, lambda cell: cell.values([*others, "test_bn"])):
            by_column = {column_of(cell): cell for cell in variant}
            ours = [_ours(by_column.get(column), m, seeds) for column in columns for m in measures]
            uniform = {"weights"} if variant[0].settings["weights"] == "uniform" else set()
            rows.append([*labels(row, setting_texts(variant[0], others | uniform)), "ours", *ours])
        if lines := theirs.get(row):
            figures = [_theirs(lines[column], m) for column in columns for m in measures]
            rows.append([*labels(row, []), "published", *figures])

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


def _headings(cells: Sequence[Cell]) -> dict[str, str]:
    """Each is true of both rows under it, or says how they differ."""
    ours, theirs = cells[0].domains[0], DOMAINS[benchmark_for(cells[0])][0]
    shares = sorted({f"{at_share(cell):.0%}" for cell in cells if column_of(cell) == "20%"})
    return {
        "all": "All",
        "20%": "20%" if shares == ["20%"] else f"{' or '.join(shares)} (paper: 20%)",
        "first": ours if ours == theirs else f"{ours} (paper: {theirs})",
    }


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
