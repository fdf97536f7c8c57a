"""What the manifest records about a run's data, software and machine."""

import platform
from collections.abc import Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fedrbn_ray.datasets.dataset import Dataset, Domain
from fedrbn_ray.datasets.listing import Listing
from fedrbn_ray.utils.source import SOURCE, source_digest

_PACKAGES = ["fedrbn-ray", "torch", "torchvision", "ray", "numpy"]
_PACKAGES += ["pillow", "matplotlib", "mlxtend", "scikit-learn"]  # These shape the images.


def domain_sizes(domains: Sequence[Domain]) -> dict[str, dict[str, int]]:
    return {d.name: {"pool": len(d.pool), "test": len(d.test)} for d in domains}


def provenance(
    listing: Listing, dataset: Dataset, hardware: dict[str, Any], arguments: list[str]
) -> dict[str, Any]:
    versions = {"python": platform.python_version()} | {p: version(p) for p in _PACKAGES}
    return {
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "arguments": arguments,
        "directory": str(Path.cwd()),
        "packages": versions | {SOURCE: source_digest()},
        "data": {
            "fingerprint": dataset.fingerprint(),
            "layout": listing.layout,
            "notes": list(listing.notes),
            "classes": list(listing.classes),
            "domains": domain_sizes(dataset.domains),
        },
        "hardware": {"platform": platform.platform(), **hardware},
    }
