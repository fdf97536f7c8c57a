"""What became of each test image of a trial, and a few of those images for the report."""

import io
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedrbn_ray.federated.reports import Example, Outcome, Tested
from fedrbn_ray.utils.grouping import grouped

_FLAGS = ("clean", "attacked", "worst")


class Outcomes(NamedTuple):
    """Of one test-time BN."""

    by_user: list[Outcome]
    examples: dict[int, Example]  # By user.


def outcomes_file(tests: Mapping[str | None, Tested], examples: int) -> bytes:
    """An .npz, which docs/run-folder.md describes."""
    outcomes = next(iter(tests.values())).outcomes
    # Thousands of users may share one large test set, which is then listed once.
    sets = grouped(range(len(outcomes)), lambda k: outcomes[k].images.tobytes())
    count = np.array([len(each.images) for each in outcomes])
    start, end = np.zeros_like(count), 0
    for users in sets:
        start[users], end = end, end + count[users[0]]
    images = np.concatenate([outcomes[users[0]].images for users in sets])
    arrays: dict[str, Any] = {"images": images, "start": start, "count": count}
    for bn, tested in tests.items():
        for name in _FLAGS:
            flags = [getattr(each, name) for each in tested.outcomes]
            arrays[_key(bn, name)] = np.concatenate(flags)
        shown = {k: each.example for k, each in enumerate(tested.outcomes) if each.example}
        if users := list(shown)[:examples]:
            arrays[_key(bn, "example_user")] = np.array(users)
            for name in Example._fields:
                values = [getattr(shown[k], name) for k in users]
                arrays[_key(bn, f"example_{name}")] = np.array(values)
    np.savez_compressed(file := io.BytesIO(), **arrays)
    return file.getvalue()


def with_fewer_examples(content: bytes, most: int) -> bytes | None:
    """Returns None if the file has no more than that."""
    with np.load(io.BytesIO(content)) as stored:
        arrays = dict(stored)
    if not (more := [name for name in arrays if "example_" in name and len(arrays[name]) > most]):
        return None
    for name in more:
        examples = arrays.pop(name)
        arrays |= {name: examples[:most]} if most else {}
    np.savez_compressed(file := io.BytesIO(), **arrays)
    return file.getvalue()


def read_outcomes(content: bytes, bn: str | None, ra: Sequence[float]) -> Outcomes | None:
    """Returns None if the file is damaged, or does not give each user that `ra`."""
    # NumPy, zipfile and zlib each have errors of their own.
    with suppress(Exception), np.load(io.BytesIO(content)) as arrays:
        images, start, count = arrays["images"], arrays["start"], arrays["count"]
        rows = [images[first : first + n] for first, n in zip(start, count, strict=True)]
        ends = count.cumsum()[:-1]
        flags: dict[str, Any] = {
            n: np.split(arrays[_key(bn, n)], ends) for n in _FLAGS if _key(bn, n) in arrays
        }
        by_user = [
            Outcome(own, **{name: each[k] for name, each in flags.items()})
            for k, own in enumerate(rows)
        ]
        if len(by_user) == len(ra) and np.allclose([each.score.ra for each in by_user], ra):
            return Outcomes(by_user, _examples(arrays, bn))
    return None


def _examples(arrays: Mapping[str, NDArray[Any]], bn: str | None) -> dict[int, Example]:
    if _key(bn, "example_user") not in arrays:
        return {}
    users, *parts = (arrays[_key(bn, f"example_{name}")] for name in ("user", *Example._fields))
    return {int(k): Example(*each) for k, *each in zip(users, *parts, strict=True)}


def _key(bn: str | None, name: str) -> str:
    return f"{bn}.{name}" if bn else name
