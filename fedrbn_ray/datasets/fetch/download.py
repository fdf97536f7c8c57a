"""A download that goes on where it stopped."""

import time
from http import HTTPStatus
from pathlib import Path

import requests

from fedrbn_ray.utils.errors import DownloadError
from fedrbn_ray.utils.terminal import progress_bar

_TRIES = 3  # In a row, without getting any further.
_TIMEOUT = 60


def download(url: str, file: Path) -> None:
    part = file.with_name(f"{file.name}.part")
    file.parent.mkdir(parents=True, exist_ok=True)
    furthest, failures = _size(part), 0
    while True:
        try:
            _continue(url, part)
            break
        except requests.RequestException as error:
            failures = 0 if _size(part) > furthest else failures + 1
            furthest = max(furthest, _size(part))
            status = None if error.response is None else error.response.status_code
            if failures == _TRIES or (status and status < HTTPStatus.INTERNAL_SERVER_ERROR):
                cause = f"HTTP status {status}" if status else type(error).__name__
                raise DownloadError(
                    f"cannot download {url} ({cause}); the same command goes on where this "
                    f"stopped, and --zip takes a {file.name} that you got another way"
                ) from None
            time.sleep(failures)
    part.replace(file)


def _size(part: Path) -> int:
    return part.stat().st_size if part.exists() else 0


def _continue(url: str, part: Path) -> None:
    have, version = _size(part), part.with_suffix(".version")
    headers = {"Accept-Encoding": "identity"}  # Ranges count the bytes as they are sent.
    if have:
        headers["Range"] = f"bytes={have}-"
    with requests.get(url, headers=headers, stream=True, timeout=_TIMEOUT) as response:
        current = response.headers.get("ETag") or response.headers.get("Last-Modified", "")
        if have and response.status_code != HTTPStatus.OK:
            sent = response.headers.get("Content-Range", "")
            if response.status_code != HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                response.raise_for_status()
            elif sent == f"bytes */{have}":
                return
            # The end of one version must not be joined to the start of another.
            same = version.exists() and version.read_text() == current
            if not (same and sent.startswith(f"bytes {have}-")):
                part.unlink()
                return _continue(url, part)
        else:
            response.raise_for_status()
            have = 0
        length = response.headers.get("Content-Length")
        total = have + int(length) if length else None
        with (
            part.open("ab" if have else "wb") as output,
            progress_bar(f"Downloading {part.stem}", total, have) as advance,
        ):
            version.write_text(current)
            for chunk in response.iter_content(2**16):
                advance(output.write(chunk))
