"""Unpacking a zip so that nothing leaves the folder, and nothing in it is overwritten."""

import shutil
import stat
import zlib
from collections.abc import Container
from pathlib import Path, PureWindowsPath
from zipfile import BadZipFile, ZipFile, ZipInfo

from fedrbn_ray.utils.errors import DamagedArchiveError, InputError
from fedrbn_ray.utils.files import atomically
from fedrbn_ray.utils.terminal import progress_bar


def unpack(archive: Path, folder: Path, only: Container[Path] | None = None) -> list[Path]:
    """Returns the files that it holds. Every entry is checked before the first is written."""
    try:
        with ZipFile(archive) as opened:
            entries = {_target(archive, entry, folder): entry for entry in opened.infolist()}
            wanted = [path for path in entries if only is None or path in only]
            files = [path for path in wanted if not entries[path].is_dir()]
            if not files:
                raise InputError(f"{archive} holds none of the files that are expected in it")
            new = [path for path in files if _is_new(archive, entries[path], path)]
            needed = sum(entries[path].file_size for path in new)
            free = shutil.disk_usage(folder).free
            if needed > free:
                raise InputError(
                    f"{archive} unpacks to {needed / 1e9:,.1f} GB, but {folder} has room for "
                    f"{free / 1e9:,.1f}"
                )
            with progress_bar(f"Unpacking {archive.name}", len(new)) as advance:
                for path in new:
                    with opened.open(entries[path]) as source, atomically(path) as output:
                        shutil.copyfileobj(source, output)
                    advance(1)
    except (BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError) as error:
        raise DamagedArchiveError(f"{archive} is not a readable zip: {error}") from None
    return files


def _target(archive: Path, entry: ZipInfo, folder: Path) -> Path:
    name = PureWindowsPath(entry.filename)  # It knows both separators, and drives.
    if name.anchor or ".." in name.parts or stat.S_ISLNK(entry.external_attr >> 16):
        raise InputError(f"{archive} is refused: {entry.filename!r} could leave its folder")
    return folder.joinpath(*name.parts)


def _is_new(archive: Path, entry: ZipInfo, path: Path) -> bool:
    if not path.exists():
        return True
    if path.stat().st_size != entry.file_size or zlib.crc32(path.read_bytes()) != entry.CRC:
        raise InputError(f"{path} differs from its copy in {archive.name}; move it away first")
    return False
