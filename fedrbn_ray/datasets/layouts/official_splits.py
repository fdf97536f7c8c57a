"""What publishers call their splits, and which of them become the pool and the test split."""

import re
from collections.abc import Mapping

from fedrbn_ray.datasets.dataset import DomainImages, Split

TRAIN, VALIDATION, TEST, WHOLE = "train", "validation", "test", "whole"

_WORDS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "crossval", "dev"), VALIDATION),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), TEST),
}
_NAME = re.compile(rf"(?:(.*)[ ._-])?({'|'.join(_WORDS)})(?:[ ._-](.*))?", re.IGNORECASE)


def split_of(stem: str) -> tuple[str, str]:
    """`art_painting_train` gives the rest of the name, `art_painting`, and TRAIN."""
    if not (match := _NAME.fullmatch(stem)):
        return stem, WHOLE
    return "_".join(filter(None, (match[1], match[3]))), _WORDS[match[2].lower()]


def is_split(name: str) -> bool:
    return name.lower() in _WORDS


def official(domain: str, splits: Mapping[str, Split]) -> tuple[DomainImages, list[str]]:
    """The domain and a note on its splits. Nothing but the training split is ever trained on."""
    if TEST in splits:
        note = "the official validation split is left out; validation images come from the pool"
        return DomainImages(splits[TRAIN], splits[TEST]), [note] if VALIDATION in splits else []
    if VALIDATION in splits:
        note = "with no labelled test split, the official validation split is the test split"
        return DomainImages(splits[TRAIN], splits[VALIDATION]), [note]
    note = "with no official test split, a fifth of every class is the test split"
    return splits[TRAIN if TRAIN in splits else WHOLE].with_test_split(domain), [note]


def by_domain(notes: Mapping[str, list[str]]) -> list[str]:
    """Each note once, after the domains that it is about."""
    return [
        f"{', '.join(name for name in notes if note in notes[name])}: {note}"
        for note in dict.fromkeys(note for each in notes.values() for note in each)
    ]
