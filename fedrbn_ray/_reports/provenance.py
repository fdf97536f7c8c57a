"""What the manifest records about a run's data, software and machine."""

import platform
import sys
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

from fedrbn_ray._data.dataset import Dataset

_PACKAGES = (
    *("fedrbn-ray", "torch", "ray", "numpy"),
    *("pillow", "matplotlib", "mlxtend", "scikit-learn"),  # These shape the images.
)


def provenance(dataset: Dataset, hardware: dict[str, Any]) -> dict[str, Any]:
    return {
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "arguments": sys.argv[1:],
        "packages": {"python": platform.python_version()} | {p: version(p) for p in _PACKAGES},
        "data": {
            "fingerprint": dataset.fingerprint(),
            "classes": dataset.num_classes,
            "domains": {
                d.name: {"pool": len(d.pool), "test": len(d.test)} for d in dataset.domains
            },
        },
        "hardware": {"platform": platform.platform(), **hardware},
    }
