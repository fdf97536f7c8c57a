"""Print the table of RA, SA and MACs of a run folder, finished or not."""

import argparse
from pathlib import Path

from fedrbn_ray._cli.exit_status import run_and_exit
from fedrbn_ray._reports.table import make_console, print_results


def _run() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the --out of a run")
    print_results(make_console(), parser.parse_args().folder)
    return True


if __name__ == "__main__":
    run_and_exit(_run)
