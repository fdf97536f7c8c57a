"""A table, and its forms as terminal text, CSV and Markdown."""

import csv
import io
import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import rich.table
from rich import box
from rich.console import Console, JustifyMethod

from fedrbn_ray.reporting.configurations import Configuration, Spread
from fedrbn_ray.reporting.labels import GUESS, study_text
from fedrbn_ray.reporting.protocol import protocol_text
from fedrbn_ray.utils.grouping import grouped
from fedrbn_ray.utils.text import printable, to_cell

_MOST_GROUPS = 6


@dataclass(frozen=True)
class Number:
    """Shown as `text`, and written to CSV in full."""

    text: str
    value: float | Spread
    rivals: Hashable = None  # Equal for the scores of a column that can be ranked.

    def __str__(self) -> str:
        return self.text


Entry = str | Number | None  # None is a result that is missing.


def score(config: Configuration, spread: Spread | None, seeds: int, *within: object) -> Entry:
    """Returns a table's entry, which says so if it rests on fewer than the table's `seeds`. It is
    ranked among those with the same task and `within`, unless its model only guesses."""
    if spread is None:
        return None
    form = ".4g" if spread.is_metric else ".1f"
    text = f"{spread.mean:{form}}" + ("" if spread.std is None else f" ± {spread.std:{form}}")
    text += f" (n={spread.seeds})" if spread.seeds < seeds else ""
    if config.only_guesses:
        return Number(text + GUESS, spread)
    return Number(text, spread, None if spread.is_metric else (config.task, *within))


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: Sequence[Sequence[Entry]]
    groups: list[tuple[str, int]] = field(default_factory=list)  # Headings, and their spans.
    notes: list[str] = field(default_factory=list)
    labels: int = 1  # The first columns, which are aligned left.
    protocol: str = ""  # The rest of its caption.
    stem: str = ""  # Of its files.

    @property
    def texts(self) -> list[list[str]]:
        return [["-" if entry is None else str(entry) for entry in row] for row in self.rows]

    @cached_property
    def best(self) -> set[tuple[int, int]]:
        """Returns the places of the highest means among rivals, as they are printed."""
        scores = {
            (r, c): (entry.rivals, float(f"{entry.value.mean:.1f}"), entry.value.seeds)
            for r, row in enumerate(self.rows)
            for c, entry in enumerate(row)
            if isinstance(entry, Number) and isinstance(entry.value, Spread) and entry.rivals
        }
        best = set()
        for places in grouped(scores, lambda place: (place[1], scores[place][0])):
            means = {scores[place][1] for place in places}
            seeds = max(scores[place][2] for place in places)
            if len(means) > 1:  # One with fewer seeds may merely lack its worst.
                best |= {place for place in places if scores[place][1:] == (max(means), seeds)}
        return best

    @property
    def cells(self) -> list[list[tuple[str, bool]]]:
        """Returns each cell's text, and whether it is bold."""
        rows = enumerate(self.texts)
        return [[(text, (r, c) in self.best) for c, text in enumerate(row)] for r, row in rows]

    @property
    def all_notes(self) -> list[str]:
        bold = "Bold: the highest mean among rows with the same users and attack, by any margin."
        return [bold, *self.notes] if self.best else self.notes

    def readable(self) -> "Table":
        """With many groups of columns, such as one for each domain, they become rows."""
        if len(self.groups) - 1 <= _MOST_GROUPS:
            return self
        rows, span = [], self.groups[1][1]
        for place, (name, _) in enumerate(self.groups[1:]):
            start = self.labels + place * span
            for row in self.rows:
                own = [
                    replace(e, rivals=(place, e.rivals))
                    if isinstance(e, Number) and e.rivals
                    else e
                    for e in row[start : start + span]
                ]
                rows += [[name, *row[: self.labels], *own]] if any(own) else []
        header = ["", *self.header[: self.labels + span]]
        return replace(self, header=header, rows=rows, groups=[], labels=self.labels + 1)

    @property
    def column_groups(self) -> list[str]:
        return [name for name, span in self.groups for _ in range(span)] or [""] * len(self.header)

    @property
    def flat_header(self) -> list[str]:
        return [f"{g} {h}".strip() for g, h in zip(self.column_groups, self.header, strict=True)]


def with_protocol(table: Table, configs: Sequence[Configuration]) -> Table:
    title = f"{table.title}: {study_text(*configs)}"
    spreads = any("±" in text for row in table.texts for text in row[table.labels :])
    return replace(table, title=title, protocol=protocol_text(configs, spreads))


def print_table(console: Console, table: Table) -> None:
    table = table.readable()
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
        console.print(
            "\n" + "\n".join(map(printable, filter(None, [table.protocol, *table.notes])))
        )


def to_csv(table: Table) -> str:
    """A score becomes three columns, and the title and notes stand in the first row."""
    columns: list[list[object]] = []
    for name, *entries in zip(table.flat_header, *table.rows, strict=True):
        values = [entry.value if isinstance(entry, Number) else entry for entry in entries]
        columns.append([name, *(v.mean if isinstance(v, Spread) else v for v in values)])
        named = str(name).endswith(("RA", "SA", "accuracy")) or str(name).startswith(("RA ", "SA "))
        if named or any(isinstance(value, Spread) and value.is_metric for value in values):
            for part in ("std", "seeds"):
                columns.append([f"{name} {part}", *(getattr(v, part, None) for v in values)])
    notes = [f"{table.title}.", *table.notes] if table.title else table.notes
    notes = [*notes, table.protocol] if table.protocol else notes
    columns.append(["table notes", " ".join(notes), *[None] * (len(table.rows) - 1)])
    cells = [[None if value == "-" else to_cell(value) for value in column] for column in columns]
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(zip(*cells, strict=True))
    return text.getvalue()


def escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*\[\]<>|$&~]|\b_|_\b)", r"\\\1", printable(text))


def to_markdown(table: Table) -> str:
    table, escape = table.readable(), escape_markdown
    rule = ["---"] * table.labels + ["--:"] * (len(table.header) - table.labels)
    cells = ([f"**{escape(t)}**" if bold else escape(t) for t, bold in row] for row in table.cells)
    body = "\n".join(
        f"| {' | '.join(row)} |" for row in [map(escape, table.flat_header), rule, *cells]
    )
    notes = map(escape, filter(None, [table.protocol, *table.all_notes]))
    return "\n\n".join([f"**{escape(table.title)}**", body, *notes]) + "\n"
