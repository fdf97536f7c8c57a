"""The file of `--partition`: for each user, the training images that they hold."""

import json
from pathlib import Path
from typing import Any

from fedrbn_ray.utils.errors import InputError
from fedrbn_ray.utils.files import expanded

Shares = list[list[int | str]]


def read_partition(file: str) -> dict[str | None, Shares]:
    """Returns the users' images by domain, or under None if the file names no domain."""
    try:
        content = json.loads(Path.read_bytes(expanded(file)), object_pairs_hook=_without_repeats)
    except OSError as error:
        raise InputError(f"cannot read the partition {file}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"the partition {file} is not JSON: {error}") from None
    by_domain = isinstance(content, dict) and any(map(_is_nested, content.values()))
    domains = content if by_domain else {None: content}
    shares = {name: _shares(file, each) for name, each in domains.items()}
    if len(sizes := {len(each) for each in shares.values()}) > 1:
        raise InputError(
            f"the partition {file} gives its domains {min(sizes)} to {max(sizes)} users, but all "
            "must have as many; join or split some users"
        )
    return shares


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("a user or a domain is named twice")
    return found


def _is_nested(value: Any) -> bool:
    return isinstance(value, dict) or (isinstance(value, list) and list in map(type, value))


def _shares(file: str, users: Any) -> Shares:
    if isinstance(users, dict):  # `sort_keys` would have put user 10 before user 2.
        keys = sorted(users, key=int) if all(map(str.isdecimal, users)) else users
        users = [users[key] for key in keys]
    if not (users and isinstance(users, list) and all(isinstance(own, list) for own in users)):
        raise InputError(
            f"the partition {file} must hold a list of images for each user, as in [[0, 2], [1, 3]]"
            ', or that for each domain, as in {"art": [[0, 2], [1, 3]]}'
        )
    # NumPy's concatenation with an empty array has made floats of many a partition's indices.
    shares = [
        [int(i) if isinstance(i, float) and i.is_integer() else i for i in own] for own in users
    ]
    for image in (image for own in shares for image in own if type(image) not in (int, str)):
        raise InputError(f"the partition {file} lists {image!r}, which is no index and no path")
    return shares
