"""Sets in their publishers' formats, alone or side by side as domains."""

from collections.abc import Sequence
from pathlib import Path

from fedrbn_ray.config.catalogue import in_order
from fedrbn_ray.datasets.files import is_photo, subfolders, walk
from fedrbn_ray.datasets.layouts.cifar import read_cifar
from fedrbn_ray.datasets.layouts.idx_files import read_idx_files
from fedrbn_ray.datasets.layouts.image_folders import FOLDERS, read_domain
from fedrbn_ray.datasets.layouts.medmnist import read_medmnist
from fedrbn_ray.datasets.layouts.official_splits import by_domain, is_split
from fedrbn_ray.datasets.layouts.parquet import read_parquet
from fedrbn_ray.datasets.layouts.published_set import PublishedSet
from fedrbn_ray.datasets.layouts.svhn import read_svhn
from fedrbn_ray.datasets.listing import Listing, make_listing
from fedrbn_ray.utils.errors import InputError

_FORMATS = (read_cifar, read_idx_files, read_svhn, read_medmnist, read_parquet)
_DEPTH = 3  # As in mnist/MNIST/raw.


def read_published(root: Path) -> Listing | None:
    folders = subfolders(root)
    with_photos = [folder for folder in folders if _has_class_folders(folder)]
    # Photos in class folders beat a `train.parquet` beside them, which may hold only their names.
    if not with_photos and _has_class_folders(root):
        return None
    sets = [] if with_photos else _sets_in(root, depth=0)
    if not sets and len(folders) == 1:  # A wrapping folder gets its own turn.
        return None
    below = {f: _sets_in(f, _DEPTH) for f in _unread(folders, sets) if f not in with_photos}
    if not (sets or any(below.values())):
        return None
    for folder in with_photos:
        others: list[Path] = []
        images = read_domain(folder, others)
        notes = [f"{path} is of no known image type, and is left out" for path in others[:1]]
        below[folder] = [PublishedSet(FOLDERS, folder.name, images, [], notes=notes)]
    side_by_side = len(sets) + sum(map(bool, below.values())) > 1
    for folder, found in below.items():
        sets += [found[0]._replace(name=folder.name)] if side_by_side and len(found) == 1 else found
    return listing_of(sets)


def _has_class_folders(root: Path) -> bool:
    above = set()
    for folder, names in walk(root):
        if folder != root and not is_split(folder.name) and any(map(is_photo, names)):
            if folder.parent in above:
                return True
            above.add(folder.parent)
    return False


def _sets_in(folder: Path, depth: int) -> list[PublishedSet]:
    sets = [each for read in _FORMATS for each in read(folder)]
    if sets or not depth:
        return sets
    return [each for inner in subfolders(folder) for each in _sets_in(inner, depth - 1)]


def _unread(folders: list[Path], sets: list[PublishedSet]) -> list[Path]:
    read = {file.parent for each in sets for file in each.files}
    return [folder for folder in folders if folder not in read]


def listing_of(sets: Sequence[PublishedSet]) -> Listing:
    def where(each: PublishedSet) -> object:
        return each.files[0] if each.files else each.name

    by_name: dict[str, PublishedSet] = {}
    for each in sets:
        if (other := by_name.setdefault(each.name, each)) is not each:
            raise InputError(
                f"{where(other)} and {where(each)} are both the domain {each.name}; give the "
                "folder of one as --data, or put each in a folder of its own"
            )
    sets = [by_name[name] for name in in_order(by_name)]
    classes = [set(each.classes or each.images.pool.labels.astype(str).tolist()) for each in sets]
    most = classes.index(max(classes, key=len))
    for each, own in zip(sets, classes, strict=True):
        if each.subject != sets[most].subject or not own & classes[most]:
            raise InputError(
                f"{where(sets[most])} and {where(each)} have different classes, so they cannot be "
                "domains of one run; give the folder of one as --data"
            )
    return make_listing(
        " and ".join(sorted({each.layout for each in sets})),
        {each.name: each.images for each in sets},
        sets[most].classes if set().union(*classes, *map(_tested, sets)) == classes[most] else None,
        by_domain({each.name: list(each.notes) for each in sets}),
        [file for each in sets for file in each.files],
    )


def _tested(each: PublishedSet) -> list[str]:
    return [str(label) for label in set(each.images.test.labels.tolist())]
