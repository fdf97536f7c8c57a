"""Dividing each domain among its users, and choosing who can afford adversarial training."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from fedrbn_ray._data.dataset import Domain
from fedrbn_ray._errors import InputError, unknown
from fedrbn_ray._random import stream
from fedrbn_ray._settings.schema import Settings
from fedrbn_ray._settings.values import limit

Rows = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class User:
    id: int
    domain: str
    at: bool
    train: Rows
    val: Rows
    test: Rows


def make_users(domains: Sequence[Domain], settings: Settings) -> list[User]:
    at_domains = _at_domains([domain.name for domain in domains], settings)
    count = settings.users_per_domain
    at_count = max(_nearest(settings.at_ratio, count), settings.at_ratio > 0)
    splits = {domain.name: _splits(domain, settings) for domain in domains}
    _check_capacity(splits, settings)
    users: list[User] = []
    for name, rows in splits.items():
        shares = zip(*(np.array_split(split, count) for split in rows), strict=True)
        for place, (train, val, test) in enumerate(shares):
            at = name in at_domains and place < at_count
            users.append(User(len(users), name, at, train, val, test))
    if isinstance(settings.users_per_round, int) and settings.users_per_round > len(users):
        raise InputError(
            f"users_per_round is {settings.users_per_round}, but there are {len(users)} users"
        )
    return users


def _nearest(share: float, count: int) -> int:
    """Halves round up, on the decimal that was typed: 0.35 of 10 is 4."""
    return math.floor(Fraction(str(share)) * count + Fraction(1, 2))


def _at_domains(names: list[str], settings: Settings) -> Sequence[str]:
    wanted = settings.at_domains
    if isinstance(wanted, tuple):
        for name in wanted:
            if name not in names:
                raise InputError(f"at_domains: {unknown('domain', name, names)}")
        return wanted
    if isinstance(wanted, int) and wanted > len(names):
        raise InputError(f"at_domains is {wanted}, but the data has {len(names)} domains")
    return names[: limit(wanted, len(names))]


def _splits(domain: Domain, settings: Settings) -> tuple[Rows, Rows, Rows]:
    rng = stream(settings.seed, "shares", domain.name)
    pool = rng.permutation(np.asarray(domain.pool, np.int64))
    val, train = np.split(pool, [_nearest(settings.val_ratio, len(pool))])
    # Every seed is tested on the same images; only who holds them changes.
    test = stream(0, "test images", domain.name).permutation(np.asarray(domain.test, np.int64))
    return (
        train[: limit(settings.max_train, len(train))],
        val[: limit(settings.max_val, len(val))],
        rng.permutation(test[: limit(settings.max_test, len(test))]),
    )


def _check_capacity(splits: dict[str, tuple[Rows, Rows, Rows]], settings: Settings) -> None:
    # BatchNorm cannot train on one image.
    needs = {"training": 2, "validation": 1 if settings.eval_every else 0, "test": 1}
    most, name, kind, images = min(
        (len(rows) // needs[kind], name, kind, len(rows))
        for name, split in splits.items()
        for kind, rows in zip(needs, split, strict=True)
        if needs[kind]
    )
    if settings.users_per_domain > most:
        raise InputError(
            f"users_per_domain is {settings.users_per_domain}, but {most} is the limit: "
            f"{name} has {images} {kind} images, and a user needs {needs[kind]}"
        )
