"""A digest of this package's own source, since an edit or a pull leaves the release as it was."""

import hashlib
from functools import cache
from pathlib import Path

PACKAGE = Path(__file__).parents[1]
SOURCE = "fedrbn-ray-source"  # Its key among the manifest's `packages`.


@cache
def source_digest() -> str:
    files = sorted(PACKAGE.rglob("[!.]*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:12]
