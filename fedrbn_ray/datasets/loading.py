"""From the `data` setting to a listing, whatever its layout, and from there to pixels."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from fedrbn_ray.config.catalogue import ARCHIVES
from fedrbn_ray.config.schema import BUILTIN
from fedrbn_ray.datasets.bit_depth import chosen_depth
from fedrbn_ray.datasets.dataset import Dataset
from fedrbn_ray.datasets.files import ARCHIVE, subfolders, walk
from fedrbn_ray.datasets.layouts.builtin import load_builtin
from fedrbn_ray.datasets.layouts.fedbn_digits import FEDBN_DIGITS, read_fedbn_digits
from fedrbn_ray.datasets.layouts.given import SUFFIX, read_given
from fedrbn_ray.datasets.layouts.grouped_folders import read_grouped
from fedrbn_ray.datasets.layouts.image_folders import FOLDERS, read_image_folders, read_one_domain
from fedrbn_ray.datasets.layouts.medmnist import is_medmnist, read_medmnist_file
from fedrbn_ray.datasets.layouts.npz_files import NPZ_FILES, read_npz_files
from fedrbn_ray.datasets.layouts.published import listing_of, read_published
from fedrbn_ray.datasets.layouts.split_lists import SPLIT_LISTS, read_split_lists
from fedrbn_ray.datasets.layouts.text_lists import TEXT_LISTS, read_text_lists
from fedrbn_ray.datasets.listing import DIGITS, Listing, make_listing
from fedrbn_ray.datasets.photo_cache import cached_measures, cached_photos
from fedrbn_ray.datasets.photos import decode_all, measure_all
from fedrbn_ray.datasets.unused import notes_on_unused
from fedrbn_ray.utils.errors import InputError
from fedrbn_ray.utils.files import expanded
from fedrbn_ray.utils.limits import check_memory
from fedrbn_ray.utils.text import decoded, listed

_Reader = Callable[[Path], Listing | None]

# Lists come before folders, since they lie beside the folders that they split. Manifests hold
# the names, so never change one.
_LAYOUTS: dict[str, _Reader] = {
    FEDBN_DIGITS: read_fedbn_digits,
    SPLIT_LISTS: read_split_lists,
    NPZ_FILES: read_npz_files,
    TEXT_LISTS: read_text_lists,
    "published sets": read_published,
    FOLDERS: read_image_folders,
}
# By `--folders`. None of them asks whether a tree is ambiguous.
_FOLDERS = {"domain/class": FOLDERS} | {
    n: f"{FOLDERS}, {n}" for n in ("class/group", "group/class")
}
_TOLD: dict[str, _Reader] = {
    name: partial(read_grouped, name, name.endswith("/group")) for name in _FOLDERS.values()
} | {FOLDERS: partial(read_image_folders, told=True)}
_WRAPPING_FOLDERS = 3


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        remedy = "download it" if isinstance(error, FileNotFoundError) else "make it readable"
        raise InputError(f"cannot read {error.filename}: {error.strerror}; {remedy}") from None


@_reading()
def list_data(
    data: str, layout: str | None = None, bit_depth: int | None = None, folders: str | None = None
) -> Listing:
    """A stored run passes its `layout`, to keep its split whatever else the folder now offers."""
    listing = _list(data, _FOLDERS[folders] if folders else layout)
    if folders and listing.layout != _FOLDERS[folders]:
        raise InputError(f"--folders is {folders}, but {data} is {listing.layout}; leave it out")
    if listing.sides or listing.missing():
        return listing
    measures = (cached_measures if listing.photos else measure_all)(listing.images)
    levels = {d.name: measures[[*d.pool, *d.test], 2:] for d in listing.domains}
    sides = int(measures[:, :2].min()), int(measures[:, :2].max())
    return replace(listing, sides=sides, bit_depth=chosen_depth(levels, bit_depth))


def _list(data: str, layout: str | None) -> Listing:
    if data == BUILTIN:
        return make_listing("built-in digits", load_builtin(), DIGITS)
    top = expanded(data)
    if top.suffix == SUFFIX and top.is_file():
        return read_given(top)
    if top.suffix.lower() == ".npz" and top.is_file() and (is_medmnist(top) or "mnist" in top.name):
        return listing_of([read_medmnist_file(top)])
    if not top.is_dir():
        raise InputError(f"the data folder {data} {_why_no_folder(data, top)}")
    stored = layout and _find(top, {layout: (_LAYOUTS | _TOLD).get(layout, read_published)})
    if not (found := stored or _find(top, _LAYOUTS)):
        raise InputError(f"{data} holds no domain: {_why_no_domain(top)}")
    listing, root = found
    notes = [*listing.notes, *map(decoded, notes_on_unused(listing, top, root))]
    if stored and len(notes) > len(listing.notes):
        notes.append(f"the run keeps the split that it was made with, from {layout}")
    return replace(listing, notes=notes)


def _find(folder: Path, readers: Mapping[str, _Reader]) -> tuple[Listing, Path] | None:
    """The first layout in the folder or in those that it wraps, and where it is."""
    for _ in range(1 + _WRAPPING_FOLDERS):
        for read in readers.values():
            if listing := read(folder):
                return listing, folder
        if len(inner := subfolders(folder)) != 1:
            break
        (folder,) = inner
    listing = read_one_domain(folder) if FOLDERS in readers else None
    return (listing, folder) if listing else None


def _why_no_folder(data: str, path: Path) -> str:
    if path.exists():
        packed = ARCHIVE.fullmatch(path.name)
        return f"is a file; {'unpack it, and ' if packed else ''}give the folder that holds it"
    for name in ARCHIVES:
        if f"data/{name}" == data:
            return f"does not exist; run `fedrbn data fetch {name}`, or pass --data"
    return "does not exist; correct --data"


def _why_no_domain(top: Path) -> str:
    files = (folder / name for folder, names in walk(top, 2) for name in names)
    if packed := [str(file) for file in files if ARCHIVE.fullmatch(file.name)]:
        return f"unpack {listed(packed)} first"
    hint = "; train/ and test/ go inside each domain's folder" if (top / "train").is_dir() else ""
    return (
        "arrange it as <domain>/<class>/<image> or <domain>.npz, or give a folder of FedBN's "
        "files, `path label` text lists, CIFAR's batches, idx files, SVHN's .mat files, "
        f"MedMNIST's .npz or Parquet{hint}"
    )


@_reading()
def load_images(listing: Listing, image_size: int) -> Dataset:
    if missing := listing.missing():
        raise InputError(missing)
    if listing.photos:
        images = cached_photos(listing.images, image_size, listing.bit_depth)
    else:
        shape = len(listing.images), 3, image_size, image_size
        what = f"{shape[0]:,} images at image_size {image_size}"
        check_memory(math.prod(shape), what, "lower image_size")
        images = np.empty(shape, np.uint8)
        for row, sized in decode_all(listing.images, image_size, listing.bit_depth):
            images[row] = sized.transpose(2, 0, 1)
    return Dataset(images, listing.labels, listing.domains, len(listing.classes))
