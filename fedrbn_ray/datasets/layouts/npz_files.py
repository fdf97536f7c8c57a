"""One `<domain>.npz` for each domain, with `images` and `labels`."""

from pathlib import Path

import numpy as np

from fedrbn_ray.config.catalogue import in_order
from fedrbn_ray.datasets.dataset import Split
from fedrbn_ray.datasets.layouts.arrays import checked_images, checked_labels
from fedrbn_ray.datasets.listing import Listing, check_not_a_split, make_listing, visible
from fedrbn_ray.utils.errors import InputError, check_memory


def read_npz_files(root: Path) -> Listing | None:
    files = {path.stem: path for path in visible(root) if path.suffix.lower() == ".npz"}
    if not files:
        return None
    for name, path in files.items():
        check_not_a_split(name, path)
    notes: list[str] = []
    sources = {name: _split(files[name], notes).with_test_split(name) for name in in_order(files)}
    return make_listing("one .npz a domain", sources, notes=notes)


def _split(path: Path, notes: list[str]) -> Split:
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
            names = list(arrays)
            size = sum(entry.file_size for entry in arrays.zip.infolist())
            check_memory(size, f"unpacked, {path}", "store the images as files in folders")
            found = [arrays[name] for name in ("images", "labels") if name in names]
    except InputError:
        raise
    except Exception as error:  # A damaged archive can raise nearly anything.
        raise InputError(f"{path} is not an .npz of plain arrays: {error}") from None
    if len(found) < 2:
        raise InputError(f"{path} must hold 'images' and 'labels', but holds {names}")
    if unread := [name for name in names if name not in ("images", "labels")]:
        notes.append(f"only images and labels are read from {path}, not {', '.join(unread)}")
    images = checked_images(path, found[0])
    return Split(images, checked_labels(path, found[1], len(images)))
