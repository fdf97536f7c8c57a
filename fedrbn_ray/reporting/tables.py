"""Every kind of table, by the name of its files."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from rich.console import Console

from fedrbn_ray.reporting.attack_table import attack_table
from fedrbn_ray.reporting.formats import WRITERS, Table, print_table
from fedrbn_ray.reporting.labels import study_text
from fedrbn_ray.reporting.paper_tables import ablation_table, benchmark_table
from fedrbn_ray.reporting.results import Configuration, Results
from fedrbn_ray.reporting.summary import domain_table, evaluation_table, summary_table
from fedrbn_ray.utils.text import printable


def _for_each_study(
    make: Callable[[Sequence[Configuration]], Table | None],
) -> Callable[[Results], list[Table]]:
    return lambda results: [
        replace(table, title=f"{table.title}: {study_text(study[0])}")
        for study in results.studies
        if (table := make(study))
    ]


TABLES: dict[str, Callable[[Results], list[Table]]] = {
    "summary": lambda results: [table] if (table := summary_table(results.configs)) else [],
    "benchmark": _for_each_study(benchmark_table),
    "ablation": _for_each_study(ablation_table),
    "evaluations": _for_each_study(evaluation_table),
    "attacks": _for_each_study(attack_table),
    "domains": _for_each_study(domain_table),
}


def table_text(results: Results, table: Table, suffix: str) -> str:
    """A table that travels on its own carries the word of what is missing."""
    return WRITERS[suffix](replace(table, notes=table.notes + results.remarks))


def print_tables(console: Console, results: Results, kinds: Sequence[str]) -> None:
    """Then says what is missing."""
    tables = [table for kind in kinds for table in TABLES[kind](results)]
    for place, table in enumerate(tables):
        console.print(("\n" if place else ""), end="")
        print_table(console, table)
    for remark in results.remarks:
        console.print(printable(remark))
