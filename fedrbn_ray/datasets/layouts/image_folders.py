"""Image folders: `<domain>/<class>/*`, or `<domain>/{train,test}/<class>/*`."""

from pathlib import Path

from fedrbn_ray.config.catalogue import in_order
from fedrbn_ray.datasets.dataset import DomainImages
from fedrbn_ray.datasets.files import holds_lists, subfolders, visible
from fedrbn_ray.datasets.layouts.class_folders import class_folders, is_photo_file, left_out
from fedrbn_ray.datasets.layouts.grouped_folders import check_not_groups
from fedrbn_ray.datasets.listing import Listing, check_not_a_split, make_listing
from fedrbn_ray.utils.errors import InputError

FOLDERS = "image folders"

_PARTS = {"train": "train", "training": "train", "test": "test", "testing": "test"}


def read_image_folders(root: Path, told: bool = False) -> Listing | None:
    # Read as domains, `train` and `test` would both be trained on.
    if _parts(root):
        return read_one_domain(root)
    folders = _folders(root)
    if len(folders) > 1:  # A lone folder may wrap the domains themselves.
        folders = {name: _unwrapped(folder) for name, folder in folders.items()}
    if not told and all(_is_domain(each) and not _parts(each) for each in folders.values()):
        check_not_groups(root, {name: [*_folders(each)] for name, each in folders.items()})
    return _read(folders)


def _unwrapped(folder: Path) -> Path:
    """Unzipping leaves `amazon/amazon/<class>`, and Office-31 has `amazon/images/<class>`."""
    inner = list(_folders(folder).values())
    wraps = len(inner) == 1 and not any(map(is_photo_file, visible(folder)))
    return inner[0] if wraps and not _is_domain(folder) and _is_domain(inner[0]) else folder


def read_one_domain(root: Path) -> Listing | None:
    """`<class>/*`, with no folder for the domain."""
    return _read({root.resolve().name: root})


def read_domain(folder: Path, others: list[Path]) -> DomainImages:
    """One among domains of other layouts. Files that are no photos are added to `others`."""
    return _domain(folder.name, _unwrapped(folder), others)


def _read(folders: dict[str, Path]) -> Listing | None:
    if not any(map(_is_domain, folders.values())):
        return None
    others: list[Path] = []
    sources = {name: _domain(name, folders[name], others) for name in in_order(folders)}
    return make_listing(FOLDERS, sources, notes=left_out(others))


def _folders(folder: Path) -> dict[str, Path]:
    return {path.name: path for path in subfolders(folder)}


def _parts(folder: Path) -> dict[str, Path]:
    """The splits of a domain that has them. A class may be called `train` too, but holds photos."""
    return {
        _PARTS[name.lower()]: path
        for name, path in _folders(folder).items()
        if name.lower() in _PARTS and _folders(path)
    }


def _is_domain(folder: Path) -> bool:
    return any(
        is_photo_file(path)
        for part in _parts(folder).values() or [folder]
        for label in _folders(part).values()
        for path in visible(label)
    )


def _domain(name: str, folder: Path, others: list[Path]) -> DomainImages:
    parts = _parts(folder)
    if not parts:
        check_not_a_split(name, folder)
        return class_folders(folder, others).with_test_split(name)
    for path in visible(folder):
        holds_images = not holds_lists(path) if path.is_dir() else is_photo_file(path)
        if holds_images and path not in parts.values():
            raise InputError(
                f"{path} lies beside train/ and test/ and would be lost; move it into train/, "
                "from which validation images are drawn too"
                + (", or rename it to test" if "test" not in parts else "")
            )
    if "train" not in parts:
        raise InputError(
            f"{folder} has test/ but no train/; add it, or move the classes out of test/"
        )
    pool = class_folders(parts["train"], others)
    if "test" not in parts:
        return pool.with_test_split(name)
    return DomainImages(pool.shuffled(name), class_folders(parts["test"], others))
