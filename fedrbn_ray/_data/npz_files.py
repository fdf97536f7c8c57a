"""One `<domain>.npz` for each domain, with `images` and `labels`."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedrbn_ray._data.benchmarks import in_order
from fedrbn_ray._data.dataset import Split
from fedrbn_ray._data.listing import (
    Listing,
    check_not_a_split,
    flat_labels,
    make_listing,
    visible,
    with_test_split,
)
from fedrbn_ray._errors import InputError


def read_npz_files(root: Path) -> Listing | None:
    files = {path.stem: path for path in visible(root) if path.suffix.lower() == ".npz"}
    if not files:
        return None
    for name, path in files.items():
        check_not_a_split(name, path)
    notes: list[str] = []
    sources = {name: with_test_split(name, _split(files[name], notes)) for name in in_order(files)}
    return make_listing("one .npz a domain", sources, notes=notes)


def _split(path: Path, notes: list[str]) -> Split:
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
            names = list(arrays)
            found = [arrays[name] for name in ("images", "labels") if name in names]
    except Exception as error:  # A damaged archive can raise nearly anything.
        raise InputError(f"{path} is not an .npz of plain arrays: {error}") from None
    if len(found) < 2:
        raise InputError(f"{path} must hold 'images' and 'labels', but holds {names}")
    if unread := [name for name in names if name not in ("images", "labels")]:
        notes.append(f"only images and labels are read from {path}, not {', '.join(unread)}")
    images = _images(path, found[0])
    return Split(images, _labels(path, found[1], len(images)))


def _images(path: Path, images: NDArray[Any]) -> NDArray[np.uint8]:
    shape = images.shape
    channel_axes = [axis for axis in (1, 3) if images.ndim == 4 and shape[axis] in (1, 3)]
    if len(channel_axes) == 1:
        images = np.moveaxis(images, channel_axes[0], 3)
        images = images[..., 0] if images.shape[3] == 1 else images
    if (len(shape) != 3 and len(channel_axes) != 1) or not images.size:
        raise InputError(
            f"{path}: images must have the shape (N, H, W), (N, H, W, C) or (N, C, H, W) with "
            f"1 or 3 channels, not {shape}"
        )
    if images.dtype == np.uint8:
        if images.max() <= 1:
            raise InputError(f"{path}: uint8 images run from 0 to 255, and these would be black")
        return images
    if images.dtype.kind != "f" or not 0 <= images.min() <= images.max() <= 1:
        span = f" from {images.min():g} to {images.max():g}" if images.dtype.kind in "iuf" else ""
        raise InputError(
            f"{path}: images must be uint8, or floats in [0, 1], not {images.dtype}{span}"
        )
    return np.asarray(np.rint(images * np.float32(255)), np.uint8)


def _labels(path: Path, labels: NDArray[Any], count: int) -> NDArray[Any]:
    labels = flat_labels(path, labels, count)
    if labels.dtype.kind in "US":
        return labels.astype(str)
    if labels.dtype.kind not in "biuf" or not (np.isfinite(labels) & (labels == labels // 1)).all():
        raise InputError(f"{path}: labels must be whole numbers or names")
    return labels.astype(np.int64)
