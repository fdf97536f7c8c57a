"""`path label` text lists beside the photos, as DomainNet, PACS and Office-Home have them."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fedrbn_ray.config.catalogue import in_order
from fedrbn_ray.datasets.dataset import DomainImages, Split
from fedrbn_ray.datasets.files import plain, shared_start
from fedrbn_ray.datasets.layouts.list_checks import (
    check_listed_once,
    check_own_domain,
    class_folders,
)
from fedrbn_ray.datasets.layouts.list_file import Line, PhotoFolders, read_list
from fedrbn_ray.datasets.layouts.list_names import find_lists
from fedrbn_ray.datasets.layouts.official_splits import (
    TEST,
    TRAIN,
    WHOLE,
    by_domain,
    is_split,
    official,
)
from fedrbn_ray.datasets.listing import Listing, make_listing
from fedrbn_ray.utils.errors import InputError

TEXT_LISTS = "text lists"

_Lists = dict[str, list[Line]]  # By split.


def read_text_lists(root: Path) -> Listing | None:
    if not (files := find_lists(root)):
        return None
    folders = PhotoFolders(root)
    domains = {
        name: {split: read_list(file, plain(name), folders) for split, file in splits.items()}
        for name, splits in files.items()
    }
    lines = [line for lists in domains.values() for each in lists.values() for line in each]
    unsplit = all(WHOLE in lists for lists in domains.values())
    if unsplit and _folders_say_more(lines, folders):
        return None
    names = class_folders(lines)
    if len(domains) == 1:
        ((name, lists),) = domains.items()
        found = _by_folder(lists, root) if names else {root.resolve().name: lists}
        domains = domains if name and len(found) == 1 else found

    sources, notes = {}, {}
    for name in in_order(domains):
        sources[name], notes[name] = _domain(name, domains[name], names or {})
        if not names:
            notes[name].append("the labels do not follow the folders, so they name the classes")
    check_listed_once([line for lists in domains.values() for line in _used(lists)])
    classes = None  # Sorted by name, so that lists with no split change nothing.
    if names and not unsplit and all(map(str.isdecimal, names)):
        classes = [names[label] for label in sorted(names, key=int)]
    for name, lists in domains.items():
        check_own_domain(name, _used(lists), domains, root)
    read = [file for splits in files.values() for file in splits.values()]
    every_note = [*by_domain(notes), *_unlisted(lines, folders)]
    return make_listing(TEXT_LISTS, sources, classes, every_note, read)


def _domain(name: str, lists: _Lists, names: dict[str, str]) -> tuple[DomainImages, list[str]]:
    if TRAIN not in lists and WHOLE not in lists:
        line = next(iter(lists.values()))[0]
        raise InputError(f"{line} is of {name}, which has no training photos; list some")
    note = None
    if TEST in lists:
        trained = {line.photo for line in lists[TRAIN]}
        if trained < {line.photo for line in lists[TEST]}:  # PACS tests on a whole unseen domain.
            lists[TEST] = [line for line in lists[TEST] if line.photo not in trained]
            note = "the test list holds the whole training list, so only its other photos "
            note += "(in PACS, crossval) are the test split"
    splits = {
        split: Split(
            np.array([line.photo for line in lines], object),
            np.array([names.get(line.label, line.label) for line in lines]),
        )
        for split, lines in lists.items()
    }
    (pool, test), notes = official(name, splits)
    pool = pool.shuffled(name) if len(lists) > 1 else pool
    return DomainImages(pool, test), [note] if note else notes


def _used(lists: _Lists) -> list[Line]:
    splits = (TRAIN, TEST) if TEST in lists else lists
    return [line for split in splits for line in lists[split]]


def _by_folder(lists: _Lists, root: Path) -> dict[str, _Lists]:
    """One `train.txt` may list several domains. They are named where their paths part."""
    above = {line.photo.parent.parent for lines in lists.values() for line in lines}
    paths = {each: [p for p in each.absolute().parts if not is_split(p)] for each in above}
    shared = shared_start(list(paths.values()))
    domains: dict[str, _Lists] = defaultdict(lambda: defaultdict(list))
    for split, lines in lists.items():
        for line in lines:
            path = paths[line.photo.parent.parent]
            name = path[min(shared, len(path) - 1)]
            domains[root.resolve().name if name in ("images", "..") else name][split].append(line)
    return {name: dict(splits) for name, splits in domains.items()}


def _folders_say_more(lines: Sequence[Line], folders: PhotoFolders) -> bool:
    """Returns whether the folders have `train/` and `test/`, or a domain that has no list."""
    listed = {folder.parent for folder in {line.photo.parent for line in lines}}
    depths = {len(folder.parts) for folder in listed}
    others = {folder.parent for folder in folders.photos} - listed
    return any(is_split(f.name) for f in listed) or any(len(f.parts) in depths for f in others)


def _unlisted(lines: Sequence[Line], folders: PhotoFolders) -> list[str]:
    """Returns a note on photos in no list, which is the only sign of a list that was cut short."""
    left = {folder.parts: set(names) for folder, names in folders.photos.items()}
    for line in lines:
        left.get(line.photo.parts[:-1], set()).discard(line.photo.name)
    if not (count := sum(map(len, left.values()))):
        return []
    example = next(Path(*parts, min(names)) for parts, names in left.items() if names)
    return [f"{count:,} photo(s) are in no list and were left out, such as {example}"]
