"""Photos, decoded once into a uint8 file that every process maps."""

import fcntl
import hashlib
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from platformdirs import user_cache_path

from fedrbn_ray.datasets.photos import decode
from fedrbn_ray.utils.errors import InputError
from fedrbn_ray.utils.files import atomically
from fedrbn_ray.utils.terminal import progress_bar

_REVISION = 1  # Raise it with any change to the pixels that `decode` gives.
_AT_ONCE = 256  # Bounds the decoded images that wait in memory.


def cached_photos(paths: Sequence[Path], size: int) -> NDArray[np.uint8]:
    """Of shape (N, 3, size, size)."""
    paths = [path.absolute() for path in paths]
    family = _digest(size, Path(os.path.commonpath(paths)).resolve())
    file = user_cache_path("fedrbn-ray") / f"photos-{family}-{_state(paths)}.npy"
    with suppress(OSError, ValueError, EOFError):  # Not there yet, or cut short.
        return _map(file)
    try:
        for stale in file.parent.glob(f"photos-{family}-*.npy"):
            with suppress(OSError), stale.open("r+b") as opened:
                fcntl.flock(opened, fcntl.LOCK_EX | fcntl.LOCK_NB)
                stale.unlink()
        with atomically(file) as output:
            shape = (len(paths), 3, size, size)
            header = {"descr": "|u1", "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(output, header)
            # Written, not mapped: a full disk would end a mapped write with SIGBUS.
            output.writelines(_decoded(paths, size))
    except OSError as error:
        raise InputError(
            f"cannot write the {3 * size**2 * len(paths) / 1e9:.1f} GB photo cache in "
            f"{file.parent}: {error.strerror}; XDG_CACHE_HOME moves it"
        ) from None
    return _map(file)


def _map(file: Path) -> NDArray[np.uint8]:
    """A lock keeps the file from being deleted as stale while a run's actors may still open it."""
    with file.open("rb") as opened:
        with suppress(OSError):  # Not every file system has locks.
            fcntl.flock(opened, fcntl.LOCK_SH)
        np.lib.format.read_magic(opened)
        shape, *_ = np.lib.format.read_array_header_1_0(opened)
        # The map holds a copy of the descriptor, and so the lock, for as long as it lives.
        return np.memmap(opened, np.uint8, "r", opened.tell(), shape)


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


def _state(paths: Sequence[Path]) -> str:
    """All that the pixels depend on. Unlike mtime, ctime cannot be put back after a change."""
    files = [(s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(os.stat, paths)]
    return _digest(version("pillow"), _REVISION, [path.parts[-3:] for path in paths], files)


def _decoded(paths: Sequence[Path], size: int) -> Iterator[bytes]:
    def channels_first(path: Path) -> bytes:
        return decode(path, size).transpose(2, 0, 1).tobytes()

    # Pillow decodes and resizes without the interpreter's lock.
    with ThreadPoolExecutor() as pool, progress_bar("Decoding photos", len(paths)) as advance:
        for start in range(0, len(paths), _AT_ONCE):
            for pixels in pool.map(channels_first, paths[start : start + _AT_ONCE]):
                yield pixels
                advance(1)
