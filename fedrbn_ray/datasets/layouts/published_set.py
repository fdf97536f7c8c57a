"""What the readers of CIFAR, MNIST and the like give: one domain each."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedrbn_ray.datasets.dataset import DomainImages
from fedrbn_ray.utils.errors import InputError


class PublishedSet(NamedTuple):
    layout: str
    name: str
    images: DomainImages
    files: Sequence[Path]
    classes: Sequence[str] | None = None  # In the order of their labels, where that is known.
    notes: Sequence[str] = ()
    subject: str = ""  # Tells apart sets whose classes are only numbers.


def class_names(
    path: Path, labels: NDArray[Any], count: int, classes: Sequence[str], first: int = 0
) -> NDArray[np.str_]:
    """The class of each of `count` images, whose labels start at `first`."""
    if labels.shape not in ((count,), (count, 1)) or not count:
        raise InputError(
            f"{path} has labels of shape {labels.shape} for {count:,} images; download it again"
        )
    known = range(first, first + len(classes))
    strays = labels[~np.isin(labels, known)] if labels.dtype.kind in "iuf" else labels
    if strays.size:
        raise InputError(
            f"{path}: labels must be {known[0]} to {known[-1]}, but one is {strays.flat[0]}; "
            "download it again, or save data of your own as <domain>.npz"
        )
    return np.array(classes)[labels.reshape(-1).astype(np.int64) - first]


def check_whole(files: Sequence[Path]) -> None:
    for file in files:
        if not file.is_file():
            raise InputError(f"{file} is missing; download it, or unpack its archive again")


def set_name(folder: Path) -> str:
    """torchvision and the Hub put the files in a folder or two below the set's own."""
    parts = folder.resolve().parts
    if "snapshots" in parts[-3:-1]:  # The Hub's cache: datasets--<owner>--<name>/snapshots/<commit>
        return parts[-4 + parts[-3:].index("snapshots")].rpartition("--")[2]
    inner = ("raw", "gzip", "data", "default", "plain_text")
    return next((part for part in parts[:-4:-1] if part not in inner), parts[-1])
