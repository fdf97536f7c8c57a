"""A data set: the images of all domains in one array, which users index into."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image


class Split(NamedTuple):
    """Images as a source has them: uint8 of shape (N, H, W) or (N, H, W, 3), or N paths."""

    images: NDArray[Any]
    labels: NDArray[Any]

    def take(self, rows: NDArray[Any]) -> "Split":
        return Split(self.images[rows], self.labels[rows])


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

    def overlap_notes(self) -> list[str]:
        """Public data sets do hold the same photo twice, and sometimes in two splits."""
        digests = [hashlib.sha256(image.data).digest() for image in self.images]
        pools = {digests[row] for domain in self.domains for row in domain.pool}
        counts = [
            f"{seen:,} of {len(domain.test):,} in {domain.name}"
            for domain in self.domains
            if (seen := sum(digests[row] in pools for row in domain.test))
        ]
        note = "some test images have the very pixels of a pool image, which raises their scores"
        return [f"{note}: {', '.join(counts)}"] if counts else []

    def portable(self) -> Self:
        """The same data set, but one whose pickle holds the pixels, for other machines."""
        return replace(self, images=np.asarray(self.images))

    def __reduce__(self) -> tuple[Callable[..., "Dataset"], tuple[Any, ...]]:
        """Memory-mapped images travel as their file's name, so all processes share its pages."""
        rest = (self.labels, self.domains, self.num_classes)
        if isinstance(self.images, np.memmap):
            return _map_again, (self.images.filename, *rest)
        return Dataset, (self.images, *rest)


def _map_again(file: str, *rest: Any) -> Dataset:
    return Dataset(np.load(file, mmap_mode="r"), *rest)


def resize(image: NDArray[np.uint8], size: int) -> NDArray[np.uint8]:
    """A grey or RGB image as (size, size, 3), resized bilinearly as in the paper."""
    if image.shape[:2] != (size, size):
        image = np.asarray(Image.fromarray(image).resize((size, size), Image.Resampling.BILINEAR))
    return np.broadcast_to(np.atleast_3d(image), (size, size, 3))
