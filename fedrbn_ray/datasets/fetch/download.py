"""A download that goes on where it stopped, and waits for a busy host."""

import re
import time
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path

import requests
from requests.adapters import HTTPAdapter
from urllib3 import BaseHTTPResponse, Retry
from urllib3.exceptions import HTTPError, InvalidHeader

from fedrbn_ray.config.catalogue import HASHES
from fedrbn_ray.datasets.fetch.hashes import check_hash
from fedrbn_ray.utils.errors import DamagedArchiveError, DownloadError
from fedrbn_ray.utils.terminal import make_console, progress_bar

_TRIES = 3  # Broken connections in a row, without getting any further.
_TIMEOUT, _LONGEST_WAIT = 60, 300


class _Waiting(Retry):
    def sleep(self, response: BaseHTTPResponse | None = None) -> None:
        assert response is not None  # Only statuses are retried here.
        seconds = max(self.get_backoff_time(), self.backoff_factor)
        with suppress(InvalidHeader):
            seconds = self.get_retry_after(response) or seconds
        if seconds > _LONGEST_WAIT:
            asked = response.headers["Retry-After"]
            raise DownloadError(f"HTTP status {response.status}, with Retry-After: {asked}")
        make_console().print(f"The host answered {response.status}; waiting {seconds:.0f} s")
        time.sleep(seconds)


_RETRY = _Waiting(
    total=5,
    connect=0,  # `_complete` retries these, as it must a body that breaks off.
    read=False,
    other=0,
    status_forcelist=[HTTPStatus.TOO_MANY_REQUESTS, *range(500, 600)],
    backoff_factor=2,
    raise_on_status=False,
)


def download(url: str, file: Path, verify: bool = True) -> None:
    """Afterwards `file` is whole and has its published hash. One that is there is only checked."""
    got, sent = file, None
    if not file.exists():
        got = file.with_name(f"{file.name}.part")
        file.parent.mkdir(parents=True, exist_ok=True)
        try:
            sent = _complete(url, got)
        except DownloadError as error:
            raise DownloadError(
                f"cannot download {url} ({error}); the same command goes on where this "
                f"stopped, and --zip takes a {file.name} that you got another way"
            ) from None
    try:
        if verify:
            check_hash(got, HASHES.get(file.name, sent), url)
    except DamagedArchiveError as error:
        got.unlink()
        raise DownloadError(
            f"{error}; it was deleted, so the same command fetches it anew. If it differs again, "
            "use another --mirror, or --skip-hashes if you trust it"
        ) from None
    got.replace(file)


def _complete(url: str, part: Path) -> str | None:
    """Returns the hash that the host gives for the file, if any."""
    furthest, failures = _size(part), 0
    with requests.Session() as session:
        for scheme in ("http://", "https://"):
            session.mount(scheme, HTTPAdapter(max_retries=_RETRY))
        while True:
            try:
                return _continue(session, url, part)
            except requests.HTTPError as error:
                raise DownloadError(f"HTTP status {error.response.status_code}") from None
            except (requests.RequestException, HTTPError) as error:
                failures = 0 if _size(part) > furthest else failures + 1
                furthest = max(furthest, _size(part))
                if failures == _TRIES:
                    raise DownloadError(type(error).__name__) from None
                time.sleep(failures)


def _sent_hash(response: requests.Response) -> str | None:
    """Hugging Face gives a large file's SHA-256 as it redirects to it."""
    for hop in (*response.history, response):
        if found := re.search(r"\b[0-9a-f]{64}\b", hop.headers.get("X-Linked-ETag", "")):
            return f"sha256:{found[0]}"
    return None


def _size(part: Path) -> int:
    return part.stat().st_size if part.exists() else 0


def _continue(session: requests.Session, url: str, part: Path) -> str | None:
    have, version = _size(part), part.with_suffix(".version")
    headers = {"Accept-Encoding": "identity"}  # Ranges count the bytes as they are sent.
    if have:
        headers["Range"] = f"bytes={have}-"
    with session.get(url, headers=headers, stream=True, timeout=_TIMEOUT) as response:
        current = response.headers.get("ETag") or response.headers.get("Last-Modified", "")
        if have and response.status_code != HTTPStatus.OK:
            sent = response.headers.get("Content-Range", "")
            if response.status_code != HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                response.raise_for_status()
            elif sent == f"bytes */{have}":
                return _sent_hash(response)
            # The end of one version must not be joined to the start of another.
            same = version.exists() and version.read_text() == current
            if not (same and sent.startswith(f"bytes {have}-")):
                part.unlink()
                return _continue(session, url, part)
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
            # Some servers label a .tar.gz as gzip-encoded, and it must stay packed.
            for chunk in response.raw.stream(2**16, decode_content=False):
                advance(output.write(chunk))
        return _sent_hash(response)
