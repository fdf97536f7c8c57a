"""Checking an archive against the hash that is published for it."""

import hashlib
from pathlib import Path

from fedrbn_ray.utils.errors import DamagedArchiveError
from fedrbn_ray.utils.terminal import make_console


def check_hash(file: Path, published: str | None, shown: object) -> None:
    """`published` is like `sha256:6c00…`."""
    if not published:
        make_console().print(f"No hash is known for {shown}; only its own checksums are checked")
        return
    algorithm, expected = published.split(":")
    make_console().print(f"Checking the {algorithm} of {shown}")
    with file.open("rb") as opened:
        # A FIPS build of OpenSSL refuses MD5 otherwise.
        digest = hashlib.file_digest(opened, lambda: hashlib.new(algorithm, usedforsecurity=False))
    if (found := digest.hexdigest()) != expected:
        raise DamagedArchiveError(
            f"{shown} is damaged, or is not the published file: its {algorithm} is {found}, "
            f"not {expected}"
        )
