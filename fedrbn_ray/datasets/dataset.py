"""A data set: the images of all domains in one array, which users index into."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fedrbn_ray.config.values import nearest
from fedrbn_ray.utils.errors import InputError
from fedrbn_ray.utils.randomness import stream

TEST_SHARE = 0.2
LARGEST_KEPT = 64  # The side, in pixels, up to which no image is shrunk unasked.


class Split(NamedTuple):
    """Images as a source has them: uint8 of shape (N, H, W) or (N, H, W, 3), or N photos."""

    images: NDArray[Any]
    labels: NDArray[Any]
    places: NDArray[Any] | None = None  # Where the source had each, once they are shuffled.

    @classmethod
    def joined(cls, splits: Sequence["Split"]) -> "Split":
        return cls(
            *(np.concatenate(arrays) for arrays in zip(*(s[:2] for s in splits), strict=True))
        )

    def take(self, rows: NDArray[Any] | slice) -> "Split":
        places = None if self.places is None else self.places[rows]
        return Split(self.images[rows], self.labels[rows], places)

    def shuffled(self, domain: str) -> "Split":
        """Folders are sorted by class, and `pool_images` takes the first images."""
        order = stream(0, "pool order", domain).permutation(len(self.labels))
        return self.take(order)._replace(
            places=order if self.places is None else self.places[order]
        )

    def with_test_split(self, domain: str) -> "DomainImages":
        """A fifth of every class becomes the test split. It is the same under every `seed`."""
        split = self.shuffled(domain)
        is_test = np.zeros(len(split.labels), bool)
        for label in np.unique(split.labels):
            rows = np.flatnonzero(split.labels == label)
            is_test[rows[-1 - np.arange(nearest(TEST_SHARE, len(rows)))]] = True
        if not is_test.any():
            raise InputError(
                f"the domain {domain} has no test images: a fifth of each class becomes the test "
                "split, which takes three images of a class; add images, or give it a test split"
            )
        return DomainImages(split.take(~is_test), split.take(is_test))


class DomainImages(NamedTuple):
    pool: Split
    test: Split


def as_arrays(domains: Mapping[str, DomainImages]) -> dict[str, NDArray[Any]]:
    """For an .npz in the cache, which `read_domains` reads."""
    arrays = {"names": np.array(list(domains))}
    for place, domain in enumerate(domains.values()):
        for kind, split in domain._asdict().items():
            parts = split._asdict().items()
            arrays |= {f"{place}.{kind}.{name}": each for name, each in parts if each is not None}
    return arrays


def read_domains(path: Path) -> dict[str, DomainImages]:
    with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:

        def split(key: str) -> Split:
            return Split(
                arrays[f"{key}.images"], arrays[f"{key}.labels"], arrays.get(f"{key}.places")
            )

        return {
            name: DomainImages(split(f"{place}.pool"), split(f"{place}.test"))
            for place, name in enumerate(arrays["names"].tolist())
        }


@dataclass(frozen=True)
class Domain:
    """A domain's rows in the data set. Training and validation images both come from `pool`."""

    name: str
    pool: range
    test: Sequence[int]
    groups: tuple[int, ...] = ()  # The sizes of runs of rows that must stay within one split.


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

    def check_brightness(self) -> None:
        for domain in self.domains:
            if (highest := self.images[domain.pool.start : domain.pool.stop].max()) <= 16:
                raise InputError(
                    f"the images of {domain.name} reach only {highest} of 255, so they are nearly "
                    "black; scale them up, or pass --bit-depth 8 if they are meant to be"
                )

    def without_repeats(self) -> Self:
        """Returns it without the test images that a model could have learnt by heart. Public data
        sets do hold the same photo in two splits."""
        digests = [hashlib.sha256(image.data).digest() for image in self.images]
        pools = {digests[row] for domain in self.domains for row in domain.pool}
        domains = []
        for domain in self.domains:
            if not (test := [row for row in domain.test if digests[row] not in pools]):
                raise InputError(
                    f"every test image of {domain.name} has the very pixels of a training image, "
                    "so none could test a model; give it other test images"
                )
            domains.append(replace(domain, test=test) if len(test) < len(domain.test) else domain)
        return replace(self, domains=tuple(domains))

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


def kept_side(longest: int) -> int:
    """Returns the side at which no image is shrunk, within the limit and what `small` takes."""
    return min(max(longest, 8), LARGEST_KEPT)


def resize(image: NDArray[np.uint8], size: int) -> NDArray[np.uint8]:
    """A grey or RGB image as (size, size, 3), resized bilinearly as in the paper."""
    if image.shape[:2] != (size, size):
        image = np.asarray(Image.fromarray(image).resize((size, size), Image.Resampling.BILINEAR))
    return np.broadcast_to(np.atleast_3d(image), (size, size, 3))
