"""Exit status: 0 when all work finished, 2 for bad input, 130 for Ctrl-C, and 1 otherwise."""

import io
import sys
from collections.abc import Callable
from typing import NoReturn

from fedrbn_ray._errors import DownloadError, InputError, StorageError


def run_and_exit(command: Callable[[], bool]) -> NoReturn:
    """`command` returns whether all of its work finished."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A table's ± must not fail an ASCII terminal.
    try:
        finished = command()
    except SystemExit as stop:  # --help exits with 0, and Ray's SIGTERM handler with 15.
        finished = not stop.code
        if not finished:
            print("terminated", file=sys.stderr)
    except (InputError, DownloadError, StorageError) as error:
        print("error:", " ".join(str(error).splitlines()), file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        sys.exit(130)
    sys.exit(0 if finished else 1)
