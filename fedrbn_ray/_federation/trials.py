"""From a sweep's points to its trials: checked against the data, merged, named and costed."""

import hashlib
import re
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from fedrbn_ray._data.dataset import Domain
from fedrbn_ray._data.users import User, at_domain_names, make_users
from fedrbn_ray._errors import TooLargeError
from fedrbn_ray._federation.cost import forward_macs, round_cost
from fedrbn_ray._federation.recipe import Recipe
from fedrbn_ray._methods.base import Method, make_method
from fedrbn_ray._records import LeftOut, Point, Trial
from fedrbn_ray._settings.schema import Settings

# These act only through the users that they make, so two values may well come to the same.
_MAKE_USERS = (
    *("users_per_domain", "share_sizes", "size_concentration", "at_ratio", "at_domains"),
    *("val_ratio", "pool_images", "max_train", "max_val", "max_test"),
)


def without_too_large(points: Sequence[Settings]) -> tuple[list[Settings], list[LeftOut]]:
    """The points whose method takes images of their size, unless there are none."""
    kept, left_out = [], {}
    for settings in points:
        try:
            make_method(settings)
            kept.append(settings)
        except TooLargeError as error:
            left_out[settings.method] = LeftOut(settings.method, str(error))
    return kept or list(points), list(left_out.values())


def make_trials(
    points: Sequence[Settings], domains: Sequence[Domain], num_classes: int
) -> list[Trial]:
    """Points that must train the same model are one trial."""
    sizes: dict[str, tuple[int, int]] = {}
    trials: dict[Hashable, Trial] = {}
    for settings in _with_each_domain(points, domains):
        method, users = make_method(settings), make_users(domains, settings)
        at_users = sum(user.at for user in users)
        asked = _asked(method, domains)
        idle = method.idle_settings(at_users, len(users) - at_users)
        point = Point(asked, _test_bn(method, at_users, idle))
        effective = asked | dict.fromkeys(idle | {"test_bn"})
        if not at_users:
            effective["at_domains"] = None

        key = (_digest(users), *(v for name, v in effective.items() if name not in _MAKE_USERS))
        if key not in trials:
            if settings.model not in sizes:
                network = Recipe.of(settings, num_classes).network()
                weight_bytes = sum(tensor.nbytes for tensor in network.tensors().values())
                sizes[settings.model] = forward_macs(network, settings.image_size), weight_bytes
            cost = round_cost(method, users, sizes[settings.model][0])
            trials[key] = Trial(
                "", settings, effective, (), len(users), at_users, *cost, *sizes[settings.model]
            )
        if settings.test_bn == "adv":  # What the saved weights are, if any point asks for it.
            usual = trials[key].settings.model_copy(update={"test_bn": "adv"})
            trials[key] = replace(trials[key], settings=usual)
        if point not in trials[key].points:
            trials[key] = replace(trials[key], points=(*trials[key].points, point))
    names = _names([trial.effective for trial in trials.values()])
    return [replace(trial, name=name) for trial, name in zip(trials.values(), names, strict=True)]


def _with_each_domain(points: Sequence[Settings], domains: Sequence[Domain]) -> Iterator[Settings]:
    for settings in points:
        if settings.at_domains == "each":
            yield from (settings.model_copy(update={"at_domains": (d.name,)}) for d in domains)
        else:
            yield settings


def _asked(method: Method, domains: Sequence[Domain]) -> dict[str, Any]:
    settings = method.settings
    unread = method.unread_settings()
    if settings.share_sizes == "equal":
        unread.add("size_concentration")
    names = at_domain_names(domains, settings)
    at_domains = "all" if len(names) == len(domains) else ",".join(names)
    return settings.model_dump() | {"at_domains": at_domains} | dict.fromkeys(unread)


def _test_bn(method: Method, at_users: int, idle: set[str]) -> str | None:
    """The plainest test-time BN that gives what was asked for."""
    asked = method.settings.test_bn
    if not method.dual_bn:
        return None
    if not at_users:
        return "clean"
    return "adv" if asked == "adv-uniform" and "temperature" in idle else asked


def _digest(users: Sequence[User]) -> bytes:
    digest = hashlib.sha256()
    for user in users:
        for rows in (user.train, user.val, user.test):
            digest.update(f"{user.at},{len(rows)};".encode() + rows.tobytes())
    return digest.digest()


def _names(trials: list[dict[str, Any]]) -> list[str]:
    """Like `fedrbn_lambda=0.5_seed=0`: the method, whatever the sweep varies, and the seed."""
    varied = [
        key
        for key in Settings.names()
        if key not in ("method", "seed") and len({trial[key] for trial in trials} - {None}) > 1
    ]
    names: dict[str, str] = {}
    for trial in trials:
        parts = [f"{key}={trial[key]}" for key in (*varied, "seed") if trial[key] is not None]
        name = "_".join([trial["method"], *(part.removesuffix(".0") for part in parts)])
        # A name is also a folder's, on a disk that may ignore case.
        name = re.sub(r"[^\w.=+-]", "+", name, flags=re.ASCII)[:200]
        if name.lower() in names:
            name += f"_{len(names)}"
        names[name.lower()] = name
    return list(names.values())
