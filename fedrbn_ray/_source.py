"""A digest of this package's own source, since an edit or a pull leaves the release as it was."""

import hashlib
from functools import cache
from pathlib import Path

SOURCE = "fedrbn-ray-source"  # Its key among the manifest's `packages`.


@cache
def source_digest() -> str:
    root, digest = Path(__file__).parent, hashlib.sha256()
    for name in sorted(path.relative_to(root) for path in root.rglob("*.py")):
        # Editors and notebooks leave files that cannot be imported.
        if all(part.isidentifier() for part in name.with_suffix("").parts):
            digest.update(ascii((name.parts, (root / name).read_bytes())).encode())
    return digest.hexdigest()[:12]
