"""From a sweep's settings to its trials: checked against the data, named and costed."""

import re
from collections.abc import Sequence
from typing import Any

from fedrbn_ray._data.dataset import Dataset
from fedrbn_ray._data.users import make_users
from fedrbn_ray._federation.cost import forward_macs, round_cost
from fedrbn_ray._federation.recipe import Recipe
from fedrbn_ray._methods.base import make_method
from fedrbn_ray._records import Trial
from fedrbn_ray._settings.schema import Settings


def make_trials(points: Sequence[Settings], dataset: Dataset) -> list[Trial]:
    """Points that differ only in settings which their method does not read are one trial."""
    distinct: dict[tuple[Any, ...], Settings] = {}
    for settings in points:
        distinct.setdefault(tuple(_effective(settings).values()), settings)
    effective = [_effective(settings) for settings in distinct.values()]

    forward: dict[str, int] = {}
    trials = []
    for name, settings, values in zip(_names(effective), distinct.values(), effective, strict=True):
        recipe = Recipe.of(settings, dataset.num_classes)
        users = make_users(dataset.domains, settings)
        if settings.model not in forward:
            forward[settings.model] = forward_macs(recipe.network(), settings.image_size)
        cost = round_cost(recipe.method, users, forward[settings.model])
        at_users = sum(user.at for user in users)
        trials.append(Trial(name, settings, values, len(users), at_users, *cost))
    return trials


def _effective(settings: Settings) -> dict[str, Any]:
    idle = make_method(settings).idle_settings()
    return {
        key: None if key in idle else ",".join(value) if isinstance(value, tuple) else value
        for key, value in settings.model_dump().items()
    }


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
