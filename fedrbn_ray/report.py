"""Make the tables, the figures and report.html of one or more run folders."""

from collections.abc import Sequence

from fedrbn_ray.cli.analysis import run_on_folders
from fedrbn_ray.cli.exit_status import run_and_exit
from fedrbn_ray.cli.flags import Parser


def _run(argv: Sequence[str] | None = None) -> bool:
    return run_on_folders(Parser(prog="fedrbn report", description=__doc__), argv)


if __name__ == "__main__":
    run_and_exit(_run)
