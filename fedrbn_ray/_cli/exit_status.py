"""Exit status: 0 when all work finished, 2 for bad input, 130 for Ctrl-C, and 1 otherwise."""

import sys
from collections.abc import Callable
from typing import NoReturn

from fedrbn_ray._errors import InputError


def run_and_exit(command: Callable[[], bool]) -> NoReturn:
    """`command` returns whether all of its work finished."""
    try:
        sys.exit(0 if command() else 1)
    except InputError as error:
        print("error:", " ".join(str(error).splitlines()), file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        sys.exit(130)
