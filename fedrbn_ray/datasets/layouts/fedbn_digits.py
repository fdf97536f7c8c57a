"""FedBN's Digits layout: `<Domain>/partitions/train_part<N>.pkl` and `<Domain>/test.pkl`."""

import re
from pathlib import Path

import numpy as np

from fedrbn_ray.config.catalogue import in_order
from fedrbn_ray.datasets.dataset import DomainImages, Split
from fedrbn_ray.datasets.files import visible
from fedrbn_ray.datasets.layouts.array_pickle import load_arrays
from fedrbn_ray.datasets.listing import DIGITS, Listing, flat_labels, make_listing
from fedrbn_ray.utils.errors import InputError

FEDBN_DIGITS = "FedBN's Digits layout"


def read_fedbn_digits(root: Path) -> Listing | None:
    found = [f.name for f in visible(root) if (f / "test.pkl").exists() or _partitions(f)]
    if not found:
        return None
    sources = {name: _domain(root / name) for name in in_order(found)}
    notes = [
        f"{name} lacks train_part{place}.pkl, so a later partition takes its place"
        for name in sources
        for place in range(len(_partitions(root / name)))
        if not (root / name / f"partitions/train_part{place}.pkl").exists()
    ]
    files = [f for name in found for f in (*_partitions(root / name), root / name / "test.pkl")]
    return make_listing(FEDBN_DIGITS, sources, DIGITS, notes, files)


def _partitions(domain: Path) -> list[Path]:
    numbered = [
        (int(match[1]), path)
        for path in domain.glob("partitions/*")
        if (match := re.fullmatch(r"train_part(\d+)\.pkl", path.name))
    ]
    return [path for _, path in sorted(numbered)]


def _domain(folder: Path) -> DomainImages:
    parts = [_split(path) for path in _partitions(folder)]
    if not parts:
        raise InputError(f"{folder} has no partitions/train_part<N>.pkl; download them")
    if len({part.images.shape[1:] for part in parts}) > 1:
        raise InputError(f"the partitions of {folder} hold images of different shapes; resize them")
    return DomainImages(Split.joined(parts), _split(folder / "test.pkl"))


def _split(path: Path) -> Split:
    match load_arrays(path):
        case (np.ndarray() as images, np.ndarray() as labels):
            pass
        case _:
            raise InputError(
                f"{path} does not hold a pair of arrays (images, labels); save it as one"
            )
    if images.ndim == 4 and images.shape[-1] == 1:
        images = images[..., 0]
    grey_or_rgb = images.ndim == 3 or (images.ndim == 4 and images.shape[-1] == 3)
    if images.dtype != np.uint8 or not grey_or_rgb or not images.size:
        raise InputError(
            f"{path}: images must be uint8 of shape (N, H, W) or (N, H, W, 3), "
            f"not {images.dtype} of shape {images.shape}; convert them"
        )
    labels = flat_labels(path, labels, len(images))
    if labels.dtype.kind not in "iuf":
        raise InputError(f"{path}: labels must be numbers, not {labels.dtype}; convert them")
    # SVHN's own files call the digit 0 "10", which would silently become an eleventh class.
    strays = labels[~np.isin(labels, range(len(DIGITS)))]
    if strays.size:
        raise InputError(
            f"{path}: labels must be the digits 0 to 9, but one is {strays[0]}; renumber them "
            "(SVHN's 10 is 0), or save other classes as <domain>.npz"
        )
    return Split(images, labels.astype(np.int64))
