"""The flags of `report` and of the scripts in analysis/."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

from fedrbn_ray.cli.exit_status import run_and_exit
from fedrbn_ray.cli.flags import Parser


def run_on_folders(
    parser: Parser, argv: Sequence[str] | None = None, table: str = "", figure: str = ""
) -> bool:
    """Makes one kind of table or of figure, or else the whole report."""
    about = "the --out of a run, finished or not; files are written into the first"
    parser.add_argument("folders", nargs="+", metavar="DIR", help=about)
    if table:
        parser.add_argument("--format", choices=["text", "csv", "md", "tex"], default="text")
    pair: dict[str, Any] = {"nargs": 2, "action": "append", "default": []}
    about = "what to call these rows, as in 'fedrbn lambda=0.5' Ours; repeat it, in their order"
    parser.add_argument("--name", metavar=("ROWS", "NAME"), help=about, **pair)
    if not figure and table in ("", "comparisons"):
        about = (
            "the first rows minus the second, with intervals, as in fedrbn fatbn; may be repeated"
        )
        parser.add_argument("--compare", metavar=("ROWS", "ROWS"), help=about, **pair)
    about = "keep the rows with this setting, or that do not read it; may be repeated"
    parser.add_argument("--where", metavar="KEY=VALUE", action="append", default=[], help=about)
    if not figure and table in ("", "grid"):
        about = "the settings down the grid, joined by commas; any others that vary are added"
        parser.add_argument("--rows", metavar="KEYS", default="", help=about)
        about = "the settings across the grid, joined by commas"
        parser.add_argument("--columns", metavar="KEYS", default="", help=about)
    about = "average over the versions of your own code, initial weights and partitions"
    parser.add_argument("--same-code", action="store_true", help=about)
    arguments = parser.parse_args(argv)
    from fedrbn_ray.reporting import commands  # Late, for a quick --help.
    from fedrbn_ray.reporting.results import Options, gather

    options = {name: value for name, value in vars(arguments).items() if name in Options._fields}
    results = gather(arguments.folders, **options)
    if table:
        commands.one_table(results, table, arguments.format)
    elif figure:
        commands.one_figure(results, figure)
    else:
        commands.report(results)
    return True


def table_script(kind: str, description: str | None) -> NoReturn:
    run_and_exit(partial(run_on_folders, Parser(description=description), table=kind))


def figure_script(kind: str, description: str | None) -> NoReturn:
    run_and_exit(partial(run_on_folders, Parser(description=description), figure=kind))
