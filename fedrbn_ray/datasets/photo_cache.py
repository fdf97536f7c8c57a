"""Photos, decoded once into a uint8 file that every process maps."""

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import BinaryIO

import numpy as np
import portalocker
from numpy.typing import NDArray
from platformdirs import user_cache_path

from fedrbn_ray.datasets.photos import Embedded, decode_all, measure_all
from fedrbn_ray.utils.errors import InputError
from fedrbn_ray.utils.files import atomically
from fedrbn_ray.utils.terminal import progress_bar

_REVISION = 1  # Raise it with any change to the pixels that `decode_all` gives.


def cached_measures(photos: Sequence[Path | Embedded]) -> NDArray[np.int32]:
    file = (
        user_cache_path("fedrbn-ray") / "image-measures" / f"{_state(_paths(photos), photos)}.npy"
    )
    with suppress(OSError, ValueError, EOFError):
        return np.asarray(np.load(file))
    measures = measure_all(photos)
    with suppress(OSError), atomically(file) as output:  # A read-only home costs only time.
        np.save(output, measures)
    return measures


def cached_photos(
    photos: Sequence[Path | Embedded], size: int, depth: int | None
) -> NDArray[np.uint8]:
    """Of shape (N, 3, size, size)."""
    paths = _paths(photos)
    family = _digest(size, depth, Path(os.path.commonpath(paths)).resolve())
    file = user_cache_path("fedrbn-ray") / f"photos-{family}-{_state(paths, photos)}.npy"
    with suppress(OSError, ValueError, EOFError):  # Not there yet, or cut short.
        return _map(file)
    try:
        for stale in file.parent.glob(f"photos-{family}-*.npy"):
            with suppress(OSError, portalocker.LockException), stale.open("r+b") as opened:
                portalocker.lock(opened, portalocker.LOCK_EX | portalocker.LOCK_NB)
                stale.unlink()
        with atomically(file) as output:
            shape = (len(paths), 3, size, size)
            header = {"descr": "|u1", "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(output, header)
            # Written, not mapped: a full disk would end a mapped write with SIGBUS.
            _write(output, photos, size, depth)
    except OSError as error:
        raise InputError(
            f"cannot write the {3 * size**2 * len(paths) / 1e9:.1f} GB photo cache in "
            f"{file.parent}: {error.strerror}; XDG_CACHE_HOME moves it"
        ) from None
    return _map(file)


def _map(file: Path) -> NDArray[np.uint8]:
    """A lock keeps the file from being deleted as stale while a run's actors may still open it."""
    with file.open("rb") as opened:
        with suppress(portalocker.LockException):  # Not every file system has locks.
            portalocker.lock(opened, portalocker.LOCK_SH)
        np.lib.format.read_magic(opened)
        shape, *_ = np.lib.format.read_array_header_1_0(opened)
        # The map holds a copy of the descriptor, and so the lock, for as long as it lives.
        return np.memmap(opened, np.uint8, "r", opened.tell(), shape)


def _paths(photos: Sequence[Path | Embedded]) -> list[Path]:
    return [(each.file if isinstance(each, Embedded) else each).absolute() for each in photos]


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


def _state(paths: Sequence[Path], photos: Sequence[Path | Embedded]) -> str:
    """All that the pixels depend on. Unlike mtime, ctime cannot be put back after a change."""
    files = [(s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(os.stat, paths)]
    names = [path.parts[-3:] for path in paths]
    rows = [(each.column, each.group, each.row) for each in photos if isinstance(each, Embedded)]
    return _digest(version("pillow"), _REVISION, names, files, *rows)


def _write(
    output: BinaryIO, photos: Sequence[Path | Embedded], size: int, depth: int | None
) -> None:
    start = output.tell()
    with progress_bar("Decoding photos", len(photos)) as advance:
        for place, pixels in decode_all(photos, size, depth):
            output.seek(start + place * pixels.size)
            output.write(pixels.transpose(2, 0, 1).tobytes())
            advance(1)
