"""What `report` and the scripts in analysis/ do with some run folders."""

from fedrbn_ray.reporting.figures.fonts import font_warnings
from fedrbn_ray.reporting.report import picture_files, pictures_of, replace_files, write_report
from fedrbn_ray.reporting.results import Results
from fedrbn_ray.reporting.tables.kinds import TABLES, print_tables, table_text
from fedrbn_ray.runs.layout import REPORT, REPORT_FILES
from fedrbn_ray.runs.store import Folder
from fedrbn_ray.utils.errors import InputError
from fedrbn_ray.utils.terminal import make_console
from fedrbn_ray.utils.text import printable


def report(results: Results) -> None:
    console = make_console()
    print_tables(console, results, [k for k in TABLES if k not in ("corruptions", "domains")])
    for warning in write_report(results):
        console.print(printable(f"Warning: {warning}"))
    folder = _shown(results)
    console.print(f"\nReport: {folder}/{REPORT} (tables and figures: {folder}/{REPORT_FILES})")


def one_table(results: Results, kind: str, form: str) -> None:
    if not (tables := TABLES[kind](results)):
        raise _nothing(kind, "table", results)
    if form == "text":
        print_tables(make_console(), results, [kind])
    else:
        print("\n".join(table_text(results, table, form) for table in tables), end="")


def one_figure(results: Results, kind: str) -> None:
    if not (files := picture_files(kind, pictures_of(results, kind))):
        raise _nothing(kind, "figure", results)
    replace_files(results.runs[0].store, [kind], ["png", "pdf"], files)
    paths = (f"{_shown(results)}/{REPORT_FILES}/{name}" for name in files)
    for line in (*paths, *results.remarks, *font_warnings(results.configs)):
        print(printable(line))


def _shown(results: Results) -> str:
    """The first run, as the user named it."""
    first = results.runs[0]
    return str(first.folder if isinstance(first.store, Folder) else first.store)


def _nothing(kind: str, what: str, results: Results) -> InputError:
    remarks = "".join(f" {remark}" for remark in results.remarks[-1:])
    return InputError(f"these runs hold no results for the {kind} {what}.{remarks}")
