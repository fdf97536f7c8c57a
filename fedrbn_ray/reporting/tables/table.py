"""A table, and its forms as terminal text, CSV and Markdown."""

import csv
import io
import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import TypeVar

import rich.table
from rich import box
from rich.console import Console, JustifyMethod

from fedrbn_ray.reporting.configurations import ASR, Configuration, Spread
from fedrbn_ray.reporting.labels import GUESS, study_text
from fedrbn_ray.reporting.protocol import protocol_text
from fedrbn_ray.utils.grouping import grouped
from fedrbn_ray.utils.text import printable, to_cell

_MOST_GROUPS, _SCORES_ACROSS = 6, 9
_Place = TypeVar("_Place")


@dataclass(frozen=True)
class Number:
    """Shown as `text`, and written to CSV in full."""

    text: str
    value: float | Spread
    rivals: Hashable = None  # Equal for the scores of a column that can be ranked.
    sign: int = 1  # Negative where lower is better.
    bold: bool = False  # Where it was ranked beyond its column.

    def __str__(self) -> str:
        return self.text


Entry = str | Number | None  # None is a result that is missing.


def score(
    config: Configuration, spread: Spread | None, seeds: int, *within: object, column: str = ""
) -> Entry:
    """Returns a table's entry, which says so if it rests on fewer than the table's `seeds`. It is
    ranked among those with the same task and `within`, unless its model only guesses
    or its users are malicious."""
    if spread is None:
        return None
    form = ".4g" if spread.is_metric else ".1f"
    text = f"{spread.mean:{form}}" + ("" if spread.std is None else f" ± {spread.std:{form}}")
    text += f" (n={spread.seeds})" if spread.seeds < seeds else ""
    if config.only_guesses:
        return Number(text + GUESS, spread)
    rivals = None if spread.is_metric or "malicious" in within else (config.task, *within)
    return Number(text, spread, rivals, -1 if column in ASR else 1)


def winners(entries: Mapping[_Place, Entry]) -> set[_Place]:
    """Returns the places of the best means among rivals, as they are printed."""
    scores = {
        place: (entry.rivals, entry.sign * float(f"{entry.value.mean:.1f}"), entry.value.seeds)
        for place, entry in entries.items()
        if isinstance(entry, Number) and isinstance(entry.value, Spread) and entry.rivals
    }
    best = set()
    for places in grouped(scores, lambda place: scores[place][0]):
        means = {scores[place][1] for place in places}
        seeds = max(scores[place][2] for place in places)
        if len(means) > 1:  # One with fewer seeds may merely lack its worst.
            best |= {place for place in places if scores[place][1:] == (max(means), seeds)}
    return best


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
    is_grid: bool = False  # It keeps its rows and columns, however wide it is.

    @property
    def texts(self) -> list[list[str]]:
        return [["-" if entry is None else str(entry) for entry in row] for row in self.rows]

    @cached_property
    def best(self) -> set[tuple[int, int]]:
        best = set()
        for c, column in enumerate(zip(*self.rows, strict=True)):
            best |= winners({(r, c): entry for r, entry in enumerate(column)})
            best |= {(r, c) for r, e in enumerate(column) if isinstance(e, Number) and e.bold}
        return best

    @property
    def cells(self) -> list[list[tuple[str, bool]]]:
        """Returns each cell's text, and whether it is bold."""
        rows = enumerate(self.texts)
        return [[(text, (r, c) in self.best) for c, text in enumerate(row)] for r, row in rows]

    @property
    def all_notes(self) -> list[str]:
        bold = "Bold: the best mean among those with the same users and attacks, by any margin."
        return [bold, *self.notes] if self.best else self.notes

    def readable(self) -> list["Table"]:
        """Returns the blocks to show, one under the other. With many groups of columns, such as one
        for each domain, they become rows."""
        if self.is_grid:
            return self._blocks()
        if len(self.groups) - 1 <= _MOST_GROUPS:
            return [self]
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
        return [replace(self, header=header, rows=rows, groups=[], labels=self.labels + 1)]

    def _blocks(self) -> list["Table"]:
        blocks, start, left = [], self.labels, self.groups[1:]
        while left:
            fitting = sum(n <= _SCORES_ACROSS for n in accumulate(span for _, span in left))
            groups, left = left[:fitting], left[fitting:]
            end = start + sum(span for _, span in groups)
            header, *rows = ([*r[: self.labels], *r[start:end]] for r in (self.header, *self.rows))
            blocks.append(
                replace(
                    self, header=[*map(str, header)], rows=rows, groups=[self.groups[0], *groups]
                )
            )
            start = end
        return blocks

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
    for place, block in enumerate(table.readable()):
        if place or table.title:
            console.print("" if place else f"{printable(table.title)}\n")
        _print_block(console, block)
    if table.notes:
        notes = filter(None, [table.protocol, *table.notes])
        console.print("\n" + "\n".join(map(printable, notes)))


def _print_block(console: Console, table: Table) -> None:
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
    console.print(shown)


def to_csv(table: Table) -> str:
    """A score becomes three columns, and the title and notes stand in the first row."""
    columns: list[list[object]] = []
    for name, *entries in zip(table.flat_header, *table.rows, strict=True):
        values = [entry.value if isinstance(entry, Number) else entry for entry in entries]
        columns.append([name, *(v.mean if isinstance(v, Spread) else v for v in values)])
        named = str(name).endswith(("RA", "SA", "ASR", "accuracy")) or str(name).startswith(
            ("RA ", "SA ")
        )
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
    escape, bodies = escape_markdown, []
    for block in table.readable():
        rule = ["---"] * block.labels + ["--:"] * (len(block.header) - block.labels)
        cells = ([f"**{escape(t)}**" if bold else escape(t) for t, bold in r] for r in block.cells)
        lines = [map(escape, block.flat_header), rule, *cells]
        bodies.append("\n".join(f"| {' | '.join(line)} |" for line in lines))
    notes = map(escape, filter(None, [table.protocol, *table.all_notes]))
    return "\n\n".join([f"**{escape(table.title)}**", *bodies, *notes]) + "\n"
