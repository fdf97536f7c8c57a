"""Dividing each domain among its users, and choosing who can afford adversarial training."""

import hashlib
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedrbn_ray.config.domain_readings import Readings
from fedrbn_ray.config.schema import Settings
from fedrbn_ray.config.values import counts, limit, nearest
from fedrbn_ray.datasets.dataset import Domain
from fedrbn_ray.datasets.label_skew import owners
from fedrbn_ray.datasets.partition import Partition
from fedrbn_ray.utils.errors import InputError
from fedrbn_ray.utils.grouping import grouped
from fedrbn_ray.utils.randomness import stream
from fedrbn_ray.utils.text import listed

Rows = NDArray[np.int64]

_LEAST_TRAIN = 2  # BatchNorm cannot train on one image.


@dataclass(frozen=True, eq=False)
class User:
    id: int
    domain: str
    at: bool
    train: Rows
    val: Rows
    test: Rows
    budget: int | None = None  # Their own attack steps.
    malicious: bool = False

    def attack_steps(self, settings: Settings) -> int:
        return (self.budget or settings.attack_steps) if self.at else 0


class Division(NamedTuple):
    users: list[User]  # Those who train.
    unseen: list[User]  # Their ids come last, so that the others' do not depend on them.


def make_users(
    domains: Sequence[Domain],
    settings: Settings,
    labels: Rows | None = None,
    partition: Partition | None = None,
) -> list[User]:
    return divide(domains, settings, labels, partition).users


def divide(
    domains: Sequence[Domain],
    settings: Settings,
    labels: Rows | None = None,
    partition: Partition | None = None,
) -> Division:
    """Only label skew needs the data set's `labels`. No test share depends on the `partition`."""
    at_domains, left_out = at_domain_names(domains, settings), unseen_names(domains, settings)
    if settings.at_ratio and set(at_domains) <= set(left_out):
        raise InputError(
            f"at_domains chooses {listed(at_domains)}, whose users are unseen and never train; "
            "choose another domain, or set at_ratio to 0"
        )
    count, training = settings.users_per_domain, training_per_domain(settings)
    at_count = max(nearest(settings.at_ratio, training), settings.at_ratio > 0)
    splits = {domain.name: _splits(domain, settings) for domain in domains}
    _check_capacity(domains, splits, settings)
    whole: dict[str, Rows] = {}
    for names in grouped(splits, left_out.__contains__) if settings.test_set == "whole" else ():
        joined = np.concatenate([splits[name][2] for name in names])
        if len(names) > 1:  # Its first images are a fair sample.
            joined = stream(settings.seed, "whole test set").permutation(joined)
        whole |= dict.fromkeys(names, joined)
    users: list[User] = []
    unseen: list[User] = []
    for name, (train, val, test) in splits.items():
        own = (
            partition.of(name, settings)
            if partition
            else _shares(name, train, val, settings, labels)
        )
        shared = whole.get(name, test)
        tests = np.array_split(test, count) if settings.test_set == "share" else [shared] * count
        for place, rows in enumerate(zip(*own, tests, strict=True)):
            if name in left_out or place >= training:
                unseen.append(User(len(unseen), name, False, *rows))
            else:
                users.append(User(len(users), name, name in at_domains and place < at_count, *rows))
    drawn = settings.users_per_round
    if isinstance(drawn, int) and drawn > len(users):
        raise InputError(
            f"users_per_round is {drawn}, but there are {len(users)} users; lower it, or raise "
            "users_per_domain"
        )
    unseen = [replace(user, id=len(users) + user.id) for user in unseen]
    users = _with_budgets(users, counts(settings.attack_budgets))
    return Division(_with_malicious(users, settings), unseen)


def malicious_count(settings: Settings, at: Sequence[bool]) -> int:
    """Returns how many users are malicious, given which are AT."""
    able = {"any": len(at), "at": sum(at), "st": len(at) - sum(at)}[settings.malicious_role]
    return max(nearest(settings.malicious_ratio, able), settings.malicious_ratio > 0)


def _with_malicious(users: list[User], settings: Settings) -> list[User]:
    """AT and ST users each give their share, so that a seed changes only who it is."""
    role, count = settings.malicious_role, malicious_count(settings, [user.at for user in users])
    order = stream(settings.seed, "malicious users").permutation(len(users))
    able = [users[k] for k in order if role == "any" or users[k].at == (role == "at")]
    if count > len(able):
        raise InputError(f"malicious_role is {role}, but there is no {role.upper()} user")
    if count == len(users):
        raise InputError(f"malicious_ratio leaves none of the {count} user(s) honest, to be scored")
    roles = grouped(able, lambda user: user.at)
    places = {u.id: (n + 0.5) / len(same) for same in roles for n, u in enumerate(same)}
    for k in sorted(places, key=lambda k: (places[k], not users[k].at))[:count]:
        users[k] = replace(users[k], malicious=True)
    return users


def training_per_domain(settings: Settings) -> int:
    count, share = settings.users_per_domain, settings.unseen_ratio
    if (training := count - max(nearest(share, count), share > 0)) < 1:
        raise InputError(
            f"unseen_ratio {share:g} leaves none of a domain's {count} user(s) to train; lower "
            "it, or raise users_per_domain"
        )
    return training


def users_per_test_set(settings: Settings, users: int) -> int:
    """How many of those who train are tested on the same images."""
    return {"share": 1, "domain": training_per_domain(settings), "whole": users}[settings.test_set]


def unseen_names(domains: Sequence[Domain], settings: Settings) -> list[str]:
    if settings.unseen_domains == "none":
        return []
    names = Readings([d.name for d in domains], "unseen_domains").chosen(settings.unseen_domains)
    if len(names) == len(domains):
        raise InputError(
            f"unseen_domains leaves no domain to train on, of {listed(names)}; for unseen users "
            "within a domain, set unseen_ratio"
        )
    return names


def _with_budgets(users: list[User], budgets: list[int]) -> list[User]:
    able = [user for user in users if user.at]
    if len(budgets) > len(able) > 0:
        raise InputError(
            f"attack_budgets has {len(budgets)} numbers, but there are {len(able)} AT users; "
            "give fewer, or raise at_ratio"
        )
    for user, steps in zip(able, cycle(budgets), strict=False):
        users[user.id] = replace(user, at=steps > 0, budget=steps or None)
    return users


def stand_ins(users: Sequence[User], local: Mapping[int, Mapping[str, NDArray[Any]]]) -> list[int]:
    """For each user, the first who has the same model and the very same test images."""
    sharing = Counter(id(user.test) for user in users)
    first: dict[Hashable, int] = {}

    def key(user: User) -> Hashable:
        return id(user.test), sharing[id(user.test)] > 1 and digest(local[user.id])

    return [first.setdefault(key(user), user.id) for user in users]


def digest(local: Mapping[str, NDArray[Any]]) -> bytes:
    return hashlib.sha256(b"".join(each.tobytes() for each in local.values())).digest()


def at_domain_names(domains: Sequence[Domain], settings: Settings) -> list[str]:
    return Readings([domain.name for domain in domains]).chosen(settings.at_domains)


def _shares(
    name: str, train: Rows, val: Rows, settings: Settings, labels: Rows | None
) -> tuple[list[Rows], list[Rows]]:
    count = settings.users_per_domain
    if settings.label_skew != "none":
        assert labels is not None
        owner = owners(name, labels[train], settings, _LEAST_TRAIN)
        return [train[owner == user] for user in range(count)], np.array_split(val, count)
    if settings.share_sizes == "equal":
        return np.array_split(train, count), np.array_split(val, count)
    rng = stream(settings.seed, "share sizes", name)
    if settings.share_sizes == "dirichlet":
        parts = rng.dirichlet(np.full(count, settings.size_concentration))
    else:  # In a random order, or the AT users would be the largest.
        sizes = rng.permutation(np.geomspace(1, settings.size_ratio, count))
        sizes = (sizes / sizes.sum() * len(train) - _LEAST_TRAIN).clip(1e-9)
        parts = sizes / sizes.sum()
    return _deal(train, parts, _LEAST_TRAIN), _deal(val, parts, int(len(val) >= count))


def _deal(rows: Rows, parts: NDArray[np.float64], least: int) -> list[Rows]:
    """Everyone gets `least`, and the rest goes by `parts`."""
    rest = len(rows) - least * len(parts)
    ends = np.rint(np.cumsum(parts) * rest).astype(int) + least * np.arange(1, len(parts) + 1)
    return np.split(rows, ends[:-1])


def cuts(pool: int, test: int, settings: Settings) -> dict[str, int]:
    """Returns the limits that leave out some images of a domain of these sizes, by split."""
    taken = limit(settings.pool_images, pool)
    val = _validation_images(taken, settings)
    limits = {
        "pool": (settings.pool_images, pool),
        "training": (settings.max_train, taken - val),
        "validation": (settings.max_val, val),
        "test": (settings.max_test, test),
    }
    return {kind: int(most) for kind, (most, there) in limits.items() if limit(most, there) < there}


def _validation_images(pool: int, settings: Settings) -> int:
    # An image for every user, as long as that leaves each of them enough to train on.
    least = min(settings.users_per_domain, pool // (_LEAST_TRAIN + 1))
    return max(nearest(settings.val_ratio, pool), least if settings.eval_every else 0)


def _splits(domain: Domain, settings: Settings) -> tuple[Rows, Rows, Rows]:
    rng = stream(settings.seed, "shares", domain.name)
    first = domain.pool[: limit(settings.pool_images, len(domain.pool))]
    pool = rng.permutation(np.asarray(first, np.int64))
    count = _validation_images(len(pool), settings)
    if domain.groups:  # They are shuffled whole, and validation takes whole ones.
        group = rng.permutation(len(domain.groups)).repeat(domain.groups)[pool - domain.pool.start]
        pool = pool[np.argsort(group, kind="stable")]
        count = count and int((group <= np.sort(group)[count - 1]).sum())
    val, train = np.split(pool, [count])
    # Every seed is tested on the same images; only who holds them changes.
    test = stream(0, "test images", domain.name).permutation(np.asarray(domain.test, np.int64))
    return (
        train[: limit(settings.max_train, len(train))],
        val[: limit(settings.max_val, len(val))],
        rng.permutation(test[: limit(settings.max_test, len(test))]),
    )


def _check_capacity(
    domains: Sequence[Domain], splits: dict[str, tuple[Rows, Rows, Rows]], settings: Settings
) -> None:
    needs = {"training": _LEAST_TRAIN, "validation": 1 if settings.eval_every else 0}
    needs["test"] = int(settings.test_set == "share")
    most, name, kind, images = min(
        (len(rows) // needs[kind], name, kind, len(rows))
        for name, split in splits.items()
        for kind, rows in zip(needs, split, strict=True)
        if needs[kind]
    )
    if settings.users_per_domain > most:
        domain = next(domain for domain in domains if domain.name == name)
        remedies = [f"lower users_per_domain to {most}"] if most else []
        remedies += _ways_to_more(kind, images, domain, settings)
        raise InputError(
            f"users_per_domain is {settings.users_per_domain}, but {most} is the limit: {name} has "
            f"{images} {kind} images, and a user needs {needs[kind]}; {', or '.join(remedies)}"
        )


def _ways_to_more(kind: str, images: int, domain: Domain, settings: Settings) -> list[str]:
    """Only those that would give the domain more images of this kind."""
    cap = {"training": "max_train", "validation": "max_val", "test": "max_test"}[kind]
    unvalidated = ["set eval_every to 0"] if kind == "validation" else []
    if getattr(settings, cap) == images and not (kind == "test" and images == len(domain.test)):
        return [f"raise {cap}", *unvalidated]
    if kind == "test":
        return [f"give {domain.name} more test images"]
    pool = limit(settings.pool_images, len(domain.pool))
    more = "raise pool_images" if pool < len(domain.pool) else f"give {domain.name} more images"
    enough = pool >= (_LEAST_TRAIN + bool(settings.eval_every)) * settings.users_per_domain
    return ["lower val_ratio"] if kind == "training" and enough else [more, *unvalidated]
