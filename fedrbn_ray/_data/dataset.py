"""A data set: the images of all domains in one array, which users index into."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image


class Split(NamedTuple):
    """Images as a source has them: uint8, (N, H, W) or (N, H, W, 3)."""

    images: NDArray[np.uint8]
    labels: NDArray[np.int64]


class DomainImages(NamedTuple):
    pool: Split
    test: Split


@dataclass(frozen=True)
class Domain:
    """A domain's rows in the data set. Training and validation images both come from `pool`."""

    name: str
    pool: range
    test: range


@dataclass(frozen=True, eq=False)
class Dataset:
    images: NDArray[Any]  # (N, 3, H, W): uint8, or floats in [0, 1]
    labels: NDArray[np.int64]
    domains: tuple[Domain, ...]
    num_classes: int

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for domain in self.domains:
            digest.update(f"{domain.name}:{len(domain.pool)}:{len(domain.test)};".encode())
        digest.update(self.images.data)
        digest.update(self.labels.astype("<i8").data)
        return digest.hexdigest()


def assemble(sources: Mapping[str, DomainImages], num_classes: int, image_size: int) -> Dataset:
    domains, start = [], 0
    for name, (pool, test) in sources.items():
        middle = start + len(pool.labels)
        end = middle + len(test.labels)
        domains.append(Domain(name, range(start, middle), range(middle, end)))
        start = end
    splits = [split for source in sources.values() for split in source]
    images = np.empty((start, 3, image_size, image_size), np.uint8)
    for row, image in enumerate(image for split in splits for image in split.images):
        images[row] = resize(image, image_size).transpose(2, 0, 1)
    labels = np.concatenate([split.labels for split in splits])
    return Dataset(images, labels, tuple(domains), num_classes)


def resize(image: NDArray[np.uint8], size: int) -> NDArray[np.uint8]:
    """A grey or RGB image as (size, size, 3), resized bilinearly as in the paper."""
    if image.shape[:2] != (size, size):
        image = np.asarray(Image.fromarray(image).resize((size, size), Image.Resampling.BILINEAR))
    return np.broadcast_to(np.atleast_3d(image), (size, size, 3))
