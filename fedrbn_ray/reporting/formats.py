"""A table, and its forms: terminal text, CSV, Markdown and LaTeX."""

import csv
import io
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import rich.table
from rich import box
from rich.console import Console, JustifyMethod

from fedrbn_ray.reporting.results import Spread
from fedrbn_ray.utils.text import printable, to_cell


@dataclass(frozen=True)
class Number:
    """Shown as `text`, and written to CSV in full."""

    text: str
    value: float | Spread

    def __str__(self) -> str:
        return self.text


Entry = str | Number | None  # None is a result that is missing.


def score(spread: Spread | None, seeds: int) -> Entry:
    """One that rests on fewer than the table's `seeds` says so."""
    if spread is None:
        return None
    text = f"{spread.mean:.1f}" + ("" if spread.std is None else f" ± {spread.std:.1f}")
    return Number(text + (f" (n={spread.seeds})" if spread.seeds < seeds else ""), spread)


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: Sequence[Sequence[Entry]]
    groups: list[tuple[str, int]] = field(default_factory=list)  # Headings, and their spans.
    notes: list[str] = field(default_factory=list)
    labels: int = 1  # The first columns, which are aligned left.

    @property
    def texts(self) -> list[list[str]]:
        return [["-" if entry is None else str(entry) for entry in row] for row in self.rows]

    @property
    def column_groups(self) -> list[str]:
        return [name for name, span in self.groups for _ in range(span)] or [""] * len(self.header)

    @property
    def flat_header(self) -> list[str]:
        return [f"{g} {h}".strip() for g, h in zip(self.column_groups, self.header, strict=True)]


def print_table(console: Console, table: Table) -> None:
    shown = rich.table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    groups = table.column_groups
    for place, name in enumerate(table.header):
        group = groups[place] if groups[place - 1 : place] != [groups[place]] else ""
        lines = map(printable, [group, name] if table.groups else [name])
        side: JustifyMethod = "left" if place < table.labels else "right"
        shown.add_column("\n".join(lines), justify=side, no_wrap=True)
    for row in table.texts:
        shown.add_row(*map(printable, row))
    # At its natural width: fitted to a narrow terminal, it would lose digits.
    shown.width = console.measure(shown, options=console.options.update_width(10_000)).maximum
    if table.title:
        console.print(f"{printable(table.title)}\n")
    console.print(shown)
    if table.notes:
        console.print("\n" + "\n".join(map(printable, table.notes)))


def to_csv(table: Table) -> str:
    """A score becomes three columns, and the title and notes stand in the first row."""
    columns: list[list[object]] = []
    for name, *entries in zip(table.flat_header, *table.rows, strict=True):
        values = [entry.value if isinstance(entry, Number) else entry for entry in entries]
        columns.append([name, *(v.mean if isinstance(v, Spread) else v for v in values)])
        if str(name).endswith(("RA", "SA")):
            for part in ("std", "seeds"):
                columns.append([f"{name} {part}", *(getattr(v, part, None) for v in values)])
    notes = [f"{table.title}.", *table.notes] if table.title else table.notes
    columns.append(["table notes", " ".join(notes), *[None] * (len(table.rows) - 1)])
    cells = [[None if value == "-" else to_cell(value) for value in column] for column in columns]
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(zip(*cells, strict=True))
    return text.getvalue()


def to_markdown(table: Table) -> str:
    def escape(text: str) -> str:
        return re.sub(r"([\\`*\[\]<>|$&~]|\b_|_\b)", r"\\\1", printable(text))

    def line(entries: Sequence[str]) -> str:
        return f"| {' | '.join(map(escape, entries))} |"

    rule = ["---"] * table.labels + ["--:"] * (len(table.header) - table.labels)
    body = "\n".join(map(line, [table.flat_header, rule, *table.texts]))
    return "\n\n".join([f"**{escape(table.title)}**", body, *map(escape, table.notes)]) + "\n"


_LATEX = str.maketrans(
    {char: f"\\{char}" for char in "&%$#_{}"}
    | {char: f"{{{char}}}" for char in "[]*"}  # After a line's end they would be its options.
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    | {"±": r"$\pm$", "λ": r"$\lambda$", "ε": r"$\epsilon$", "μ": r"$\mu$"}
)


def to_latex(table: Table) -> str:
    """A float that needs the packages booktabs and graphicx."""

    def escape(text: str) -> str:
        return re.sub(r"(?<!\w)'(?=\w)", "`", printable(text)).translate(_LATEX)

    def line(entries: Sequence[str]) -> str:
        return " & ".join(map(escape, entries)) + r" \\"

    head, rules, start = [], "", 1
    for name, span in table.groups:
        head.append(rf"\multicolumn{{{span}}}{{c}}{{{escape(name)}}}")
        rules += rf"\cmidrule(lr){{{start}-{start + span - 1}}}" if name else ""
        start += span
    lines = [
        r"% Needs \usepackage{booktabs,graphicx}",
        r"\begin{table}[htbp]",
        r"\centering",
        rf"\caption{{{escape(table.title)}}}",
        r"\smallskip",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{'l' * table.labels}{'r' * (len(table.header) - table.labels)}}}",
        r"\toprule",
        *([" & ".join(head) + r" \\", rules] if head else []),
        line(table.header),
        r"\midrule",
        *map(line, table.texts),
        r"\bottomrule",
        r"\end{tabular}}",
        r"\par\smallskip",
        rf"\parbox{{\linewidth}}{{\footnotesize\raggedright {escape(' '.join(table.notes))}}}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


WRITERS: dict[str, Callable[[Table], str]] = {"csv": to_csv, "md": to_markdown, "tex": to_latex}
