"""Every kind of table, by the name of its files."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache

from rich.console import Console

from fedrbn_ray.reporting.configurations import Configuration
from fedrbn_ray.reporting.results import Results
from fedrbn_ray.reporting.tables.attacks import attack_table, corruption_table, evaluation_table
from fedrbn_ray.reporting.tables.comparisons import comparison_tables
from fedrbn_ray.reporting.tables.grid import grid_tables
from fedrbn_ray.reporting.tables.latex import to_latex
from fedrbn_ray.reporting.tables.paper import ablation_table, benchmark_table
from fedrbn_ray.reporting.tables.summary import summary_table
from fedrbn_ray.reporting.tables.table import Table, print_table, to_csv, to_markdown, with_protocol
from fedrbn_ray.reporting.tables.users import domain_table, unseen_table, user_table
from fedrbn_ray.utils.text import printable


def _for_each(
    groups: str, make: Callable[[Sequence[Configuration]], Table | None]
) -> Callable[[Results], list[Table]]:
    """Returns a function that makes a table for each of the results' `studies` or `settings`."""
    return lambda results: [
        with_protocol(table, configs)
        for configs in getattr(results, groups)
        if (table := make(configs))
    ]


_MAKERS: dict[str, Callable[[Results], list[Table]]] = {
    "summary": lambda results: [table] if (table := summary_table(results.configs)) else [],
    "grid": grid_tables,
    "users": _for_each("studies", user_table),
    "unseen": _for_each("settings", unseen_table),
    "comparisons": comparison_tables,
    "benchmark": _for_each("studies", benchmark_table),
    "ablation": _for_each("studies", ablation_table),
    "evaluations": _for_each("studies", evaluation_table),
    "attacks": _for_each("studies", attack_table),
    "corruptions": _for_each("studies", corruption_table),
    "domains": _for_each("studies", domain_table),
}
# A report both prints and writes its tables, and the intervals are slow to compute.
TABLES = {kind: lru_cache(1)(make) for kind, make in _MAKERS.items()}
WRITERS: dict[str, Callable[[Table], str]] = {"csv": to_csv, "md": to_markdown, "tex": to_latex}


def table_text(results: Results, table: Table, suffix: str) -> str:
    """Returns a table's file, whose notes also say what is missing from the results."""
    return WRITERS[suffix](replace(table, notes=table.notes + results.remarks))


def print_tables(console: Console, results: Results, kinds: Sequence[str]) -> None:
    """Prints these kinds of table, and then says what is missing."""
    tables = [table for kind in kinds for table in TABLES[kind](results)]
    for place, table in enumerate(tables):
        console.print(("\n" if place else ""), end="")
        print_table(console, table)
    for remark in results.remarks:
        console.print(printable(remark))
