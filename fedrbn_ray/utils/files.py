"""Writing a file so that a reader, or a crash, never meets half of it."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from fedrbn_ray.utils.errors import InputError

PARTIAL = ".partial-"


def expanded(path: str | os.PathLike[str]) -> Path:
    """With `~` as the home folder. A `~name` that is no user's stays, as it does in a shell."""
    if "\0" in os.fspath(path):
        raise InputError(f"{path!r} is no path")
    return Path(os.path.expanduser(path))  # noqa: PTH111 (never raises)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a file to write, which then takes the name."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(PARTIAL + uuid.uuid4().hex)
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def atomically(path: Path) -> Iterator[BinaryIO]:
    with replacing(path) as partial, partial.open("wb") as file:
        yield file


def write_atomically(path: Path, content: bytes) -> None:
    with atomically(path) as file:
        file.write(content)


def write_output(path: Path, content: bytes) -> None:
    """For a place that the user chose, and so can mend."""
    try:
        write_atomically(path, content)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
