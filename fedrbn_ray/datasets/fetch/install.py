"""Making a data folder of a data set's archives."""

import json
from collections.abc import Container, Sequence
from pathlib import Path

from fedrbn_ray.config.catalogue import ARCHIVES, HASHES
from fedrbn_ray.datasets.fetch.download import download
from fedrbn_ray.datasets.fetch.hashes import check_hash
from fedrbn_ray.datasets.fetch.unpack import unpack
from fedrbn_ray.datasets.loading import list_data
from fedrbn_ray.utils.errors import DamagedArchiveError, DownloadError, InputError, unknown
from fedrbn_ray.utils.files import write_atomically
from fedrbn_ray.utils.terminal import make_console
from fedrbn_ray.utils.text import printable


def fetch(
    name: str, folder: Path, zips: Sequence[Path], mirror: str | None, verify: bool = True
) -> None:
    urls = {url.rpartition("/")[2]: url for url in ARCHIVES[name]}
    if mirror is not None:
        if not mirror.startswith(("http://", "https://")):
            raise InputError(f"--mirror is {mirror!r}, but must start with http:// or https://")
        urls = {archive: f"{mirror.rstrip('/')}/{archive}" for archive in urls}
    on_disk = _match(zips, list(urls))
    for archive, path in on_disk.items() if verify else ():  # Before hours of downloading.
        try:
            check_hash(path, HASHES.get(archive), path)
        except DamagedArchiveError as error:
            # The user may have packed it, with fewer classes, say.
            advice = f"unless you made it yourself, get {archive} again"
            make_console().print(printable(f"Warning: {error}; {advice}"))
    first, *photo_archives = urls
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _install(urls[first], on_disk.get(first), verify, folder, folder)
        if photo_archives:
            # The lists name 10 of DomainNet's 345 classes.
            listed = list_data(str(folder)).images
            only, root = set(listed), listed[0].parents[2]
            for archive in photo_archives:
                _install(urls[archive], on_disk.get(archive), verify, folder, root, only)
    except OSError as error:
        raise InputError(f"cannot write {error.filename or folder}: {error.strerror}") from None


def _match(zips: Sequence[Path], archives: list[str]) -> dict[str, Path]:
    for path in zips:
        if not path.is_file():
            raise InputError(f"--zip {path} is not a file")
    if len(zips) == len(archives) == 1:  # A browser may have renamed it.
        return {archives[0]: zips[0]}
    for path in zips:
        if path.name not in archives:
            raise InputError(f"--zip: {unknown('archive', path.name, archives)}")
    return {path.name: path for path in zips}


def _install(
    url: str,
    on_disk: Path | None,
    verify: bool,
    folder: Path,
    into: Path,
    only: Container[Path] | None = None,
) -> None:
    fetched = folder / ".downloads" / url.rpartition("/")[2]
    record = fetched.with_suffix(".json")
    tar = fetched.name.endswith(".tar.gz")
    if on_disk:
        files = unpack(on_disk, into, only, tar)
    elif record.exists() and all(
        (into / name).exists() for name in json.loads(record.read_bytes())
    ):
        return
    else:
        download(url, fetched, verify)
        try:
            files = unpack(fetched, into, only, tar)
        except DamagedArchiveError as error:
            fetched.unlink()
            advice = "it was deleted, so the same command fetches it anew"
            raise DownloadError(f"{error}; {advice}") from None
    write_atomically(record, json.dumps([str(path.relative_to(into)) for path in files]).encode())
    if not on_disk:
        fetched.unlink()
