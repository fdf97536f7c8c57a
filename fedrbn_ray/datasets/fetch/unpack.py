"""Unpacking a zip or a .tar.gz so that nothing leaves the folder, and nothing is overwritten."""

import gzip
import io
import shutil
import stat
import tarfile
import zlib
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple
from zipfile import BadZipFile, ZipFile

from fedrbn_ray.utils.errors import DamagedArchiveError, InputError
from fedrbn_ray.utils.files import atomically
from fedrbn_ray.utils.terminal import progress_bar

_DAMAGE = BadZipFile, tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError, RuntimeError


class _Entry(NamedTuple):
    name: str
    size: int
    is_dir: bool
    special: bool  # A link or a device.
    open: Callable[[], Any]


@contextmanager
def _zip_entries(archive: Path) -> Iterator[list[_Entry]]:
    with ZipFile(archive) as opened:
        yield [
            _Entry(
                each.filename,
                each.file_size,
                each.is_dir(),
                stat.S_ISLNK(each.external_attr >> 16),
                partial(opened.open, each),
            )
            for each in opened.infolist()
        ]


@contextmanager
def _tar_entries(archive: Path) -> Iterator[list[_Entry]]:
    with gzip.open(archive) as stream, tarfile.open(fileobj=stream, mode="r:") as opened:
        members = opened.getmembers()
        stream.seek(0, io.SEEK_END)  # The only checksum is there, and tarfile stops short of it.
        yield [
            _Entry(
                each.name,
                each.size,
                each.isdir(),
                not (each.isfile() or each.isdir()),
                partial(opened.extractfile, each),
            )
            for each in members
        ]


def unpack(
    archive: Path, folder: Path, only: Container[Path] | None = None, tar: bool = False
) -> list[Path]:
    """Returns the files that it holds. Every entry is checked before the first is written."""
    try:
        with (_tar_entries if tar else _zip_entries)(archive) as held:
            entries = {_target(archive, entry, folder): entry for entry in held}
            wanted = [path for path in entries if only is None or path in only]
            files = [path for path in wanted if not entries[path].is_dir]
            if not files:
                raise InputError(f"{archive} holds none of the files that are expected in it")
            new = [path for path in files if _is_new(archive, entries[path], path)]
            needed = sum(entries[path].size for path in new)
            free = shutil.disk_usage(folder).free
            if needed > free:
                raise InputError(
                    f"{archive} unpacks to {needed / 1e9:,.1f} GB, but {folder} has room for "
                    f"{free / 1e9:,.1f}"
                )
            with progress_bar(f"Unpacking {archive.name}", len(new)) as advance:
                for path in new:
                    with entries[path].open() as source, atomically(path) as output:
                        shutil.copyfileobj(source, output)
                    advance(1)
    except _DAMAGE as error:
        kind = ".tar.gz" if tar else "zip"
        raise DamagedArchiveError(f"{archive} is not a readable {kind}: {error}") from None
    return files


def _target(archive: Path, entry: _Entry, folder: Path) -> Path:
    name = PureWindowsPath(entry.name)  # It knows both separators, and drives.
    if name.anchor or ".." in name.parts or entry.special:
        raise InputError(f"{archive} is refused: {entry.name!r} could leave its folder")
    return folder.joinpath(*name.parts)


def _is_new(archive: Path, entry: _Entry, path: Path) -> bool:
    if not path.exists():
        return True
    with entry.open() as theirs:
        if path.stat().st_size != entry.size or path.read_bytes() != theirs.read():
            raise InputError(f"{path} differs from its copy in {archive.name}; move it away first")
    return False
