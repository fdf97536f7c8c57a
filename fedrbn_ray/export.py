"""Write one user's model as an ordinary network, which loads with torch alone."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fedrbn_ray._cli.exit_status import run_and_exit
from fedrbn_ray._cli.flags import Parser, add_flags
from fedrbn_ray._files import expanded
from fedrbn_ray._settings.attacks import Choice
from fedrbn_ray._settings.layers import FLAGS, Layer, validate

__all__: list[str] = []


def _run(argv: Sequence[str] | None = None) -> bool:
    parser = Parser(
        prog="fedrbn export", usage="%(prog)s RUN --user N [flags]", description=__doc__
    )
    parser.add_argument("run", metavar="RUN", help="the --out of a run")
    parser.add_argument("--user", type=int, required=True, metavar="N", help="as in users.csv")
    parser.add_argument(
        "--out",
        type=Path,
        metavar="FILE",
        help="a .pt or .pt2 file (default: user<N>.pt, beside the trial's weights)",
    )
    add_flags(parser, Choice.model_fields)
    given = vars(parser.parse_args(argv))
    _export(given.pop("run"), given.pop("user"), given.pop("out"), given, FLAGS)
    return True


def _export(where: str, user: int, out: Path | None, given: dict[str, Any], source: str) -> Path:
    choice = validate(Choice, [Layer(given, source)])

    from fedrbn_ray._evaluation.stored_run import StoredRun

    run = StoredRun(where)

    from fedrbn_ray._evaluation.export import export_user

    return export_user(run, user, choice, out and expanded(out))


if __name__ == "__main__":
    run_and_exit(_run)
