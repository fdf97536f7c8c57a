"""From the `data` setting to a listing, whatever its layout, and from there to pixels."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedrbn_ray.config.presets import PRESETS
from fedrbn_ray.config.schema import BUILTIN
from fedrbn_ray.datasets.dataset import Dataset, resize
from fedrbn_ray.datasets.layouts.builtin import load_builtin
from fedrbn_ray.datasets.layouts.fedbn_digits import read_fedbn_digits
from fedrbn_ray.datasets.layouts.given import SUFFIX, read_given
from fedrbn_ray.datasets.layouts.image_folders import FOLDERS, read_image_folders, read_one_domain
from fedrbn_ray.datasets.layouts.npz_files import read_npz_files
from fedrbn_ray.datasets.layouts.split_lists import read_split_lists
from fedrbn_ray.datasets.listing import DIGITS, Listing, make_listing, visible
from fedrbn_ray.datasets.photo_cache import cached_photos
from fedrbn_ray.utils.errors import InputError, check_memory
from fedrbn_ray.utils.files import expanded

# Lists come before folders, since they lie beside the folders that they split.
_LAYOUTS = (read_fedbn_digits, read_split_lists, read_npz_files, read_image_folders)
_WRAPPING_FOLDERS = 3


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None


@_reading()
def list_data(data: str) -> Listing:
    if data == BUILTIN:
        return make_listing("built-in digits", load_builtin(), DIGITS)
    folder = expanded(data)
    if folder.suffix == SUFFIX and folder.is_file():
        return read_given(folder)
    if not folder.is_dir():
        problem = "does not exist"
        if folder.exists():
            problem = "is a file; give the folder that holds it"
        for name, preset in PRESETS.items():
            if preset.get("data") == data:
                problem += f"; run `fedrbn data fetch {name}`, or pass --data"
        raise InputError(f"the data folder {data} {problem}")
    for _ in range(1 + _WRAPPING_FOLDERS):
        for read in _LAYOUTS:
            if listing := read(folder):
                return _noting_unread_folders(listing, folder)
        inner = [path for path in visible(folder) if path.is_dir()]
        if len(inner) != 1:
            break
        (folder,) = inner
    if listing := read_one_domain(folder):
        return listing
    is_split = (folder / "train").is_dir()
    hint = "; train/ and test/ go inside each domain's folder" if is_split else ""
    raise InputError(
        f"{data} holds no domain: expected <domain>/<class>/<image>, <domain>.npz, "
        f"<domain>_train.pkl or <Domain>/partitions/train_part0.pkl in it{hint}"
    )


def _noting_unread_folders(listing: Listing, root: Path) -> Listing:
    """Beside the layout that was found, a folder may be a domain in another."""
    read = {domain.name for domain in listing.domains}
    unread = [path.name for path in visible(root) if path.is_dir() and path.name not in read]
    if unread and listing.layout != FOLDERS:
        note = f"read as {listing.layout}, which leaves out the folder(s) {', '.join(unread)}"
        return replace(listing, notes=[*listing.notes, note])
    return listing


@_reading()
def load_images(listing: Listing, image_size: int) -> Dataset:
    if missing := listing.missing():
        raise InputError(missing)
    if listing.photos:
        images = cached_photos(listing.images, image_size)
    else:
        shape = len(listing.images), 3, image_size, image_size
        what = f"{shape[0]:,} images at image_size {image_size}"
        check_memory(math.prod(shape), what, "lower image_size")
        images = np.empty(shape, np.uint8)
        for row, image in enumerate(listing.images):
            sized = image if image.shape[:2] == shape[2:] else resize(image, image_size)
            images[row] = sized.transpose(2, 0, 1) if sized.ndim == 3 else sized
    return Dataset(images, listing.labels, listing.domains, len(listing.classes))
