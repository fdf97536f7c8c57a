"""One split's photos, as `<class>/<image>`."""

from pathlib import Path

import numpy as np

from fedrbn_ray.datasets.dataset import Split
from fedrbn_ray.datasets.files import ARCHIVE, is_photo, visible
from fedrbn_ray.utils.errors import InputError


def is_photo_file(path: Path) -> bool:
    return is_photo(path.name) and not path.is_dir()


def class_folders(folder: Path, others: list[Path]) -> Split:
    """Files that are no photos are added to `others`."""
    photos: list[Path] = []
    for entry in visible(folder):
        for path in visible(entry) if entry.is_dir() else [entry]:
            if path.is_dir() or (path is entry and is_photo_file(path)):
                raise InputError(
                    f"{path} is out of place; arrange the photos as {folder}/<class>/<image>"
                    + (", and keep each patient's in either train/ or test/" * path.is_dir())
                )
            (photos if is_photo_file(path) else others).append(path)
    if not photos:
        packed = [f"unpack {path}" for path in others if ARCHIVE.fullmatch(path.name)]
        remedy = packed[0] if packed else f"put them at {folder}/<class>/<image>"
        raise InputError(f"{folder} holds no images; {remedy}, or move the folder away")
    return Split(np.array(photos, object), np.array([path.parent.name for path in photos]))


def left_out(others: list[Path]) -> list[str]:
    note = f"{len(others):,} file(s) of no known image type were left out"
    return [f"{note}, such as {others[0]}"] if others else []
