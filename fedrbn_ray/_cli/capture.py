"""Sending all that libraries print to a log file."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO


@contextmanager
def output_to(log: Path) -> Iterator[TextIO]:
    """Yields the real standard output. Descriptors are swapped, since Ray prints from C++ too."""
    _flush()
    real = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    try:
        with log.open("ab") as file:
            for descriptor in real:
                os.dup2(file.fileno(), descriptor)
        encoding = sys.stdout.encoding
        with open(real[1], "w", encoding=encoding, errors="replace", closefd=False) as stdout:
            yield stdout
    finally:
        _flush()
        for descriptor, copy in real.items():
            os.dup2(copy, descriptor)
            os.close(copy)


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
