"""What a data set holds, before any photo is decoded."""

import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedrbn_ray.config.values import limit
from fedrbn_ray.datasets.dataset import Domain, DomainImages, Split, kept_side
from fedrbn_ray.utils.errors import InputError
from fedrbn_ray.utils.text import decoded

DIGITS = tuple("0123456789")


@dataclass(frozen=True, eq=False)
class Listing:
    layout: str
    domains: tuple[Domain, ...]
    classes: tuple[str, ...]
    labels: NDArray[np.int64]
    images: Sequence[Any]  # Arrays, or photos: paths, or rows of Parquet files.
    notes: Sequence[str] = ()
    files: Collection[Path] = ()  # Those that were read, besides photos.
    # Each image's index in its domain's training set, as that was given. None for other images.
    places: Sequence[int | None] = ()
    sides: tuple[int, int] | None = None  # The shortest and the longest of any image.
    bit_depth: int | None = None  # How many bits its 16-bit images use, if it has any.

    @property
    def image_size(self) -> int | None:
        return self.sides and kept_side(self.sides[1])

    @property
    def photos(self) -> bool:
        return not any(isinstance(image, np.ndarray) for image in self.images)

    def missing(self) -> str | None:
        """One message for all the photos that are listed but not there."""
        absent = [path for path in self.images if isinstance(path, Path) and not path.is_file()]
        if not absent:
            return None
        return (
            f"{len(absent):,} of the {len(self.images):,} listed images are missing; unpack the "
            f"photos beside the lists, or take the missing ones off them, such as {absent[0]}"
        )

    def check_first(self, pool_images: int | str) -> None:
        """The first images of a pool that is sorted by class would hold only some classes."""
        for domain in self.domains:
            labels = self.labels[domain.pool]
            taken = limit(pool_images, len(labels))
            expected = np.bincount(labels) * taken / len(labels)
            # A shuffled pool misses a class that it expects 15 of once in three million times.
            if lost := set(np.flatnonzero(expected >= 15)) - set(labels[:taken]):
                raise InputError(
                    f"the first {taken} images of {domain.name} hold no "
                    f"{self.classes[min(lost)]!r}, as if they were sorted by class; shuffle "
                    "them, or pass --pool-images all"
                )


def make_listing(
    layout: str,
    sources: Mapping[str, DomainImages],
    classes: Sequence[str] | None = None,
    notes: Sequence[str] = (),
    files: Collection[Path] = (),
) -> Listing:
    """Labels are matched by name, so that they agree across domains that lack a class."""
    domains, start = [], 0
    for name, (pool, test) in sources.items():
        middle = start + len(pool.labels)
        end = middle + len(test.labels)
        if not start < middle < end:
            lacks = "test images" if middle > start else "training images"
            raise InputError(f"the domain {name} has no {lacks}: that split is empty; fill it")
        domains.append(Domain(decoded(name), range(start, middle), range(middle, end)))
        start = end
    splits = [split for source in sources.values() for split in source]
    names = [_name(label) for split in splits for label in split.labels.tolist()]
    if len(found := set(names)) < 2:
        raise InputError(f"the data has only the class {names[0]!r}; give it two or more")
    number = {_name(name): place for place, name in enumerate(classes or _classes(found))}
    labels = np.array([number[name] for name in names], np.int64)
    images = [image for split in splits for image in split.images]
    notes = [*map(decoded, notes), *_check_classes(domains, list(number), labels)]
    places = [place for source in sources.values() for place in _places(*source)]
    return Listing(layout, tuple(domains), tuple(number), labels, images, notes, files, places)


def _places(pool: Split, test: Split) -> list[int | None]:
    trained = range(len(pool.labels)) if pool.places is None else pool.places.tolist()
    return [*trained, *([None] * len(test.labels) if test.places is None else test.places.tolist())]


def _check_classes(
    domains: Sequence[Domain], classes: Sequence[str], labels: NDArray[np.int64]
) -> list[str]:
    """Domains may lack a class, but so it also looks when they number their classes differently."""
    pools = {domain.name: set(labels[domain.pool].tolist()) for domain in domains}
    trained = set().union(*pools.values())
    if untrained := set(labels.tolist()) - trained:
        label = min(untrained)
        name = next(domain.name for domain in domains if label in labels[domain.test])
        raise InputError(
            f"the class {classes[label]!r} has test images only, in {name}; give it training "
            "images, or take it out of the test split"
        )
    lacks = []
    for name, pool in pools.items():
        if lost := trained - pool:
            more = f" and {len(lost) - 1} more" if len(lost) > 1 else ""
            lacks.append(f"{name} lacks {classes[min(lost)]!r}{more}")
    return [f"the domains' classes differ: {'; '.join(lacks)}"] if lacks else []


def check_not_a_split(name: str, path: object) -> None:
    arranged = "<domain>/{train,test}/<class>/ or as one <domain>.npz"
    if not isinstance(path, Path):
        arranged = "{domain: {'train': ..., 'test': ...}}"
    words = set(re.findall("[a-z]+", name.lower()))
    if words & {"test", "testing", "val", "valid", "validation", "eval"}:
        raise InputError(
            f"{path} looks like a test split, but would be trained on as a domain; arrange the "
            f"data as {arranged}, or rename it"
        )


def flat_labels(path: object, labels: NDArray[Any], images: int) -> NDArray[Any]:
    if labels.shape not in ((images,), (images, 1)):
        raise InputError(
            f"{path}: {images} images, but labels of shape {labels.shape}; give each image one "
            "class number or name"
        )
    return labels.reshape(-1)


def _name(label: object) -> str:
    # macOS decomposes the accents in file names.
    return unicodedata.normalize("NFC", decoded(str(label)))


def _classes(names: set[str]) -> list[str]:
    spellings: dict[str, str] = {}
    for name in sorted(names):
        plain = " ".join(name.casefold().replace("_", " ").split())
        plain = str(int(plain)) if plain.isdecimal() else plain
        if (other := spellings.setdefault(plain, name)) != name:
            raise InputError(f"the data has the classes {other!r} and {name!r}; spell them alike")
    numbers = all(name.removeprefix("-").isdecimal() for name in names)
    return sorted(sorted(names), key=int) if numbers else sorted(names)
