"""Fetch the paper's data, or show what a data set holds."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from fedrbn_ray._cli.exit_status import run_and_exit
from fedrbn_ray._cli.flags import Parser
from fedrbn_ray._errors import InputError
from fedrbn_ray._files import expanded
from fedrbn_ray._settings.catalogue import ARCHIVES

__all__: list[str] = []


def _parser() -> Parser:
    parser = Parser(prog="fedrbn data", description=__doc__)
    actions = parser.add_subparsers(dest="action", required=True)
    fetch = actions.add_parser("fetch", help="download and unpack one of the paper's data sets")
    fetch.add_argument("name", type=str.lower, choices=ARCHIVES)
    fetch.add_argument("--out", type=Path, metavar="DIR", help="where to (default: data/NAME)")
    fetch.add_argument(
        "--zip",
        type=Path,
        nargs="+",
        action="extend",
        default=[],
        metavar="FILE",
        help="archives that are on disk already, in place of their download",
    )
    fetch.add_argument("--mirror", metavar="URL", help="a web folder that holds the same archives")
    show = actions.add_parser("show", help="count the images, and draw a contact sheet")
    show.add_argument("data", nargs="?", default="builtin", help="a folder (default: builtin)")
    show.add_argument(
        "--sheet",
        type=Path,
        default=Path("contact-sheet.png"),
        metavar="FILE",
        help="the PNG to write (default: %(default)s)",
    )
    return parser


def _run(argv: Sequence[str] | None = None) -> bool:
    arguments = _parser().parse_args(argv)
    if arguments.action == "show":
        _show(arguments.data, expanded(arguments.sheet))
        return True
    from fedrbn_ray._fetch.install import fetch

    folder = expanded(arguments.out or Path("data", arguments.name))
    fetch(arguments.name, folder, arguments.zip, arguments.mirror)
    _show(str(folder), sheet=None)
    print(f"\nReady: --data {shlex.quote(str(folder))}")
    return True


def _show(data: str, sheet: Path | None) -> None:
    from fedrbn_ray._data.loading import list_data
    from fedrbn_ray._data.overview import contact_sheet, counts
    from fedrbn_ray._files import write_output
    from fedrbn_ray._reports.formats import print_table
    from fedrbn_ray._terminal import make_console

    if sheet and sheet.suffix.lower() != ".png":
        raise InputError(f"--sheet is {sheet}, but must end in .png")
    listing = list_data(data)
    print_table(make_console(), counts(listing))
    if missing := listing.missing():
        raise InputError(missing)
    if sheet:
        write_output(sheet, contact_sheet(listing))
        print(f"\nContact sheet: {sheet}")


if __name__ == "__main__":
    run_and_exit(_run)
