"""What `report` and the scripts in analysis/ share. Imports are late, for a quick `--help`."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from fedrbn_ray._cli.exit_status import run_and_exit
from fedrbn_ray._cli.flags import Parser
from fedrbn_ray._errors import InputError
from fedrbn_ray._files import expanded
from fedrbn_ray._text import printable

if TYPE_CHECKING:
    from fedrbn_ray._reports.cells import Results


def folder_parser(description: str | None, prog: str | None = None) -> Parser:
    parser = Parser(prog=prog, description=description)
    parser.add_argument(
        "folders",
        type=Path,
        nargs="+",
        metavar="DIR",
        help="the --out of a run, finished or not; files are written into the first",
    )
    return parser


def gather_folders(arguments: argparse.Namespace) -> "Results":
    from fedrbn_ray._reports.cells import gather

    return gather([expanded(folder) for folder in arguments.folders])


def _nothing(kind: str, what: str, results: "Results") -> InputError:
    remarks = "".join(f" {remark}" for remark in results.remarks[-1:])
    return InputError(f"these runs hold no results for the {kind} {what}.{remarks}")


def table_script(kind: str, description: str | None) -> NoReturn:
    def run() -> bool:
        parser = folder_parser(description)
        parser.add_argument("--format", choices=["text", "csv", "md", "tex"], default="text")
        arguments = parser.parse_args()
        results = gather_folders(arguments)

        from fedrbn_ray._reports.tables import TABLES, print_tables, table_text
        from fedrbn_ray._terminal import make_console

        if not (tables := TABLES[kind](results)):
            raise _nothing(kind, "table", results)
        if arguments.format == "text":
            print_tables(make_console(), results, [kind])
        else:
            print("\n".join(table_text(results, t, arguments.format) for t in tables), end="")
        return True

    run_and_exit(run)


def figure_script(kind: str, description: str | None) -> NoReturn:
    def run() -> bool:
        results = gather_folders(folder_parser(description).parse_args())

        from fedrbn_ray._reports.report import picture_files, pictures_of, replace_files
        from fedrbn_ray._reports.run_folder import REPORT_FILES

        if not (files := picture_files(kind, pictures_of(results, kind))):
            raise _nothing(kind, "figure", results)
        folder = results.runs[0].folder / REPORT_FILES
        replace_files(folder, [kind], ["png", "pdf"], files)
        for line in (*(str(folder / name) for name in files), *results.remarks):
            print(printable(line))
        return True

    run_and_exit(run)
