"""FedBN's split lists: `<domain>_train.pkl` and `<domain>_test.pkl`, beside the photos."""

import re
from pathlib import Path

import numpy as np

from fedrbn_ray.config.catalogue import in_order
from fedrbn_ray.datasets.dataset import DomainImages, Split
from fedrbn_ray.datasets.files import visible
from fedrbn_ray.datasets.layouts.array_pickle import load_arrays
from fedrbn_ray.datasets.listing import Listing, make_listing
from fedrbn_ray.utils.errors import InputError

SPLIT_LISTS = "FedBN's split lists"


def read_split_lists(root: Path) -> Listing | None:
    matches = (re.fullmatch(r"(.+)_(train|test)\.pkl", path.name) for path in visible(root))
    names = in_order({match[1] for match in matches if match})
    if not names:
        return None
    sources = {
        name: DomainImages(_split(root, name, "train"), _split(root, name, "test"))
        for name in names
    }
    files = [root / f"{name}_{part}.pkl" for name in names for part in ("train", "test")]
    return make_listing(SPLIT_LISTS, sources, files=files)


def _split(root: Path, domain: str, part: str) -> Split:
    file = root / f"{domain}_{part}.pkl"
    match load_arrays(file):
        case (np.ndarray(ndim=1) | list() as paths, np.ndarray(ndim=1) | list() as classes):
            photos = np.array([_photo(root, file, path) for path in paths], object)
            if len(photos) == len(classes):
                return Split(photos, np.array([str(name) for name in classes]))
    raise InputError(
        f"{file} does not hold a pair (paths, class names) of the same length; download it again"
    )


def _photo(root: Path, file: Path, listed: object) -> Path:
    """Whatever precedes `<domain>/<class>/<file>` is a folder on the machine that made the list."""
    parts = re.split(r"[/\\]", listed)[-3:] if isinstance(listed, str) else []
    if len(parts) < 3 or {"", ".", ".."} & set(parts):
        raise InputError(
            f"{file} lists {str(listed)[:80]!r}, not <domain>/<class>/<file>; correct that path"
        )
    return root.joinpath(*parts)
