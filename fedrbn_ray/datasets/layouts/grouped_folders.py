"""Image folders with a level of groups, such as patients, whose images must stay in one split."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedrbn_ray.config.values import nearest
from fedrbn_ray.datasets.dataset import TEST_SHARE, DomainImages, Split
from fedrbn_ray.datasets.files import plain, subfolders
from fedrbn_ray.datasets.layouts.class_folders import class_folders, left_out
from fedrbn_ray.datasets.listing import Listing, check_not_a_split, make_listing
from fedrbn_ray.utils.errors import InputError
from fedrbn_ray.utils.grouping import grouped
from fedrbn_ray.utils.randomness import stream
from fedrbn_ray.utils.text import listed

_PERSON = re.compile(
    r"(pat(ient)?|pt?|sub(j|ject)?|case|participant|person|id|mouse|rat|donor|slide|study)\d+"
)


def check_not_groups(root: Path, inner: Mapping[str, list[str]]) -> None:
    """Domains share their classes. Patients who were taken for classes or for domains would be
    recognised by their other images, and so give a perfect score on noise."""
    names = Counter(plain(name) for each in inner.values() for name in each)
    unshared = sum(count == 1 for count in names.values()) > len(names) / 2
    alone = sum(len(each) == 1 for each in inner.values()) > len(inner) / 2
    by_name = [
        bool(n) and all(_PERSON.fullmatch(plain(name)) for name in n) for n in (inner, names)
    ]
    alone |= by_name[0]
    if len(inner) > 1 and (unshared or alone or by_name[1]):
        first, second = listed([*inner], 3), listed(max(inner.values(), key=len), 3)
        other = "group/class" if alone else "class/group"
        raise InputError(
            f"{root} can be read in two ways, with {first} as folders that hold {second}. If those "
            "are domains that hold classes, pass --folders domain/class. If the "
            f"{'outer' if alone else 'inner'} ones are groups, such as patients, and the others "
            f"classes, pass --folders {other}, which keeps each group within one split"
        )


def read_grouped(layout: str, class_first: bool, root: Path) -> Listing | None:
    """One domain. A fifth of each class's groups is the test split, the same under every `seed`."""
    if len(outer := subfolders(root)) < 2:
        return None
    for folder in outer:
        check_not_a_split(folder.name, folder)
    others: list[Path] = []
    photos = [photo for folder in outer for photo in class_folders(folder, others).images]

    def label(photo: Path) -> str:
        return photo.parts[-3 if class_first else -2]

    groups = grouped(photos, lambda photo: plain(photo.parts[-2 if class_first else -3]))
    groups = [groups[k] for k in stream(0, "groups").permutation(len(groups))]
    tested = set[int]()
    for same in grouped(range(len(groups)), lambda k: label(groups[k][0])):
        tested.update(same[: nearest(TEST_SHARE, len(same))])
    if not tested:
        raise InputError(f"{root} has too few groups for a test split; a class needs three")
    sides = [[g for k, g in enumerate(groups) if (k in tested) == side] for side in (False, True)]
    splits = ([photo for group in side for photo in group] for side in sides)
    images = DomainImages(*(Split(np.array(s, object), np.array([*map(label, s)])) for s in splits))
    listing = make_listing(layout, {root.resolve().name: images}, notes=left_out(others))
    sizes = tuple(len(group) for side in sides for group in side)
    return replace(listing, domains=(replace(listing.domains[0], groups=sizes),))
