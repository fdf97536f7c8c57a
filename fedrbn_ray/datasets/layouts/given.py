"""Data that a Python call gives. It is kept as one file in the cache, where later commands and
`--resume` find it."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sized
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from platformdirs import user_cache_path

from fedrbn_ray.datasets.dataset import DomainImages, Split, as_arrays, read_domains, resize
from fedrbn_ray.datasets.layouts.arrays import check_not_black, checked_images, checked_labels
from fedrbn_ray.datasets.listing import Listing, check_not_a_split, make_listing
from fedrbn_ray.datasets.photos import pixels
from fedrbn_ray.utils.errors import InputError
from fedrbn_ray.utils.files import atomically

SUFFIX = ".domains"


def store_given(domains: Mapping[str, Any], image_size: int) -> Path:
    if not (isinstance(domains, Mapping) and domains):
        raise InputError(
            "data must be a folder, or a dict from each domain's name to its (images, labels) "
            "or its torch Dataset"
        )
    numbers: dict[str, int] = {}
    sources = {str(name): _domain(name, domains[name], image_size, numbers) for name in domains}
    if len(sources) < len(domains):
        raise InputError(f"two of the domains {list(domains)} have the same name; rename one")
    arrays = as_arrays(sources)
    digest = hashlib.sha256()
    for key, array in arrays.items():
        digest.update(json.dumps([key, array.shape, array.dtype.str]).encode() + array.tobytes())
    path = user_cache_path("fedrbn-ray") / f"given-{digest.hexdigest()[:16]}{SUFFIX}"
    try:
        with atomically(path) as file:
            np.savez(file, allow_pickle=False, **arrays)
    except OSError as error:
        problem = f"cannot write {path}: {error.strerror}"
        raise InputError(f"{problem}; XDG_CACHE_HOME moves it") from None
    return path


def read_given(path: Path) -> Listing:
    try:
        sources = read_domains(path)
    except Exception as error:  # A damaged archive can raise nearly anything.
        raise InputError(f"{path} is damaged; give the data again: {error}") from None
    return make_listing("given in Python", sources)


def _domain(name: object, given: Any, size: int, numbers: dict[str, int]) -> DomainImages:
    where = f"data[{name!r}]"
    check_not_a_split(str(name), where)
    if not isinstance(given, Mapping):
        return _split(where, given, size, numbers).with_test_split(str(name))
    if set(given) != {"train", "test"}:
        raise InputError(
            f"{where} must have the keys 'train' and 'test', not {[*given]}; rename them"
        )
    pool = _split(f"{where}['train']", given["train"], size, numbers)
    return DomainImages(pool, _split(f"{where}['test']", given["test"], size, numbers))


def _array(value: Any) -> NDArray[Any]:
    return np.asarray(value.numpy(force=True) if hasattr(value, "detach") else value)


def _split(where: str, given: Any, size: int, numbers: dict[str, int]) -> Split:
    if isinstance(given, tuple | list) and len(given) == 2 and not isinstance(given[0], tuple):
        images, labels = given
        if not isinstance(images, list | tuple):
            resized = [resize(image, size) for image in checked_images(where, _array(images))]
            return Split(np.stack(resized), checked_labels(where, _array(labels), len(resized)))
        if len(images) != len(labels):
            raise InputError(
                f"{where}: {len(images)} images, but {len(labels)} labels; give each one"
            )
        return _from_pairs(where, zip(images, labels, strict=True), size)
    if hasattr(given, "batch_sampler"):
        raise InputError(f"{where} is a DataLoader; pass its .dataset")
    # An ImageFolder numbers the classes that it finds, so one missing folder shifts the rest.
    for name, number in getattr(getattr(given, "dataset", given), "class_to_idx", {}).items():
        if numbers.setdefault(name, number) != number:
            raise InputError(
                f"{where} gives the class {name!r} the label {number}, and an earlier set gives it "
                f"{numbers[name]}; pass the folder itself, whose classes are matched by name"
            )
    if isinstance(given, Sized) and hasattr(given, "__getitem__") and not hasattr(given, "shape"):
        return _from_pairs(where, (given[row] for row in range(len(given))), size)
    if isinstance(given, Iterable) and not hasattr(given, "shape"):
        return _from_pairs(where, given, size)
    raise InputError(f"{where} must be (images, labels) or a Dataset, not {type(given).__name__}")


def _from_pairs(where: str, pairs: Iterable[Any], size: int) -> Split:
    images, labels = [], []
    for row, pair in enumerate(pairs):
        if not (isinstance(pair, tuple | list) and len(pair) == 2):
            kind = type(pair).__name__
            raise InputError(
                f"{where}: item {row} must be (image, label), not {kind}; yield such pairs"
            )
        image = pixels(pair[0]) if isinstance(pair[0], Image.Image) else _array(pair[0])
        image = checked_images(f"{where}, item {row}", image[None], may_be_black=True)[0]
        images.append(resize(image, size))
        labels.append(_array(pair[1]))
    if not images:
        raise InputError(f"{where} has no images; give it some, or leave it out")
    check_not_black(where, stack := np.stack(images))
    return Split(stack, checked_labels(where, np.stack(labels), len(images)))
