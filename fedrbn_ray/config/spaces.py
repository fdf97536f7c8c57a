"""Spaces: settings in which every list is an axis of a grid, and every mapping a random axis."""

import itertools
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedrbn_ray.config.distributions import Distribution, parse_distribution
from fedrbn_ray.config.files import check_keys, read_mapping
from fedrbn_ray.config.launch import Launch
from fedrbn_ray.config.layers import Layer, validate
from fedrbn_ray.config.schema import Searching, Settings
from fedrbn_ray.utils.errors import InputError, unknown
from fedrbn_ray.utils.files import expanded

MAX_TRIALS = 10_000

# A sweep loads its images once.
_NOT_AXES = ("data", "image_size")
_LISTS = ("lr_milestones", "attack_budgets")  # One value of these is itself several numbers.


@dataclass(frozen=True)
class Space:
    path: Path
    points: list[dict[str, Any]]  # Of the grids. A value may be a `Distribution`.
    searching: Searching = field(default_factory=Searching)

    @property
    def name(self) -> str:
        return self.path.stem

    @property
    def builtin(self) -> bool:
        return self.path in builtin_spaces().values()


def random_axes(point: dict[str, Any]) -> dict[str, Distribution]:
    return {key: value for key, value in point.items() if isinstance(value, Distribution)}


def builtin_spaces() -> dict[str, Path]:
    here = Path(__file__).parent
    in_wheel, in_checkout = here / "tune_spaces", here.parents[1] / "tune_spaces"
    folder = in_wheel if in_wheel.is_dir() else in_checkout
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def load_space(name: str) -> Space:
    spaces = builtin_spaces()
    path = spaces.get(name, expanded(name))
    if not path.is_file():
        raise InputError(f"{unknown('space', name, spaces)}, or give the path of a space file")
    return parse_space(read_mapping(path), path)


def parse_space(common: dict[str, Any], path: Path) -> Space:
    check_keys(common, [*Settings.names(), *Launch.names(), *Searching.names(), "grids"], path)
    options = {key: common.pop(key) for key in Searching.names() if key in common}
    searching = validate(Searching, [Layer(options, str(path))])
    grids = common.pop("grids", [{}])
    grids = [grids] if isinstance(grids, dict) else grids
    if not (grids and isinstance(grids, list) and all(isinstance(g, dict) for g in grids)):
        raise InputError(f"{path}: 'grids' must be a list whose entries hold settings")
    all_axes, size = [], 0
    for grid in grids:
        all_axes.append(axes := _axes(common | grid, path))
        random = any(isinstance(values[0], Distribution) for values in axes.values())
        size += math.prod(map(len, axes.values())) * (searching.samples if random else 1)
        if size > MAX_TRIALS:
            trials = f"{min(size, 10**9):,} trials or more"
            raise InputError(f"{path}: {trials}, and a sweep may have {MAX_TRIALS:,}")
    points = [
        dict(zip(axes, values, strict=True))
        for axes in all_axes
        for values in itertools.product(*axes.values())
    ]
    for key in _NOT_AXES:
        if any(p.get(key) != points[0].get(key) or key in random_axes(p) for p in points):
            raise InputError(f"{path}: {key} must be the same in every trial of a sweep")
    if not any(map(random_axes, points)) and (ignored := options.keys() - {"early_stopping"}):
        raise InputError(f"{path}: {min(ignored)} needs a random axis, as in {{uniform: [0, 1]}}")
    return Space(path, points, searching)


def _are_numbers(value: Any) -> bool:
    return isinstance(value, list) and len(value) > 1 and all(str(n).isdecimal() for n in value)


def _axes(grid: dict[str, Any], path: Path) -> dict[str, list[Any]]:
    axes: dict[str, list[Any]] = {}
    for key, value in grid.items():
        if key in Launch.names():
            raise InputError(f"{path}: {key} is no part of a space; give it as a flag")
        if key in Searching.names():
            raise InputError(f"{path}: {key} belongs at the top level, not in a grid")
        if value == []:
            raise InputError(f"{path}: {key} has no values")
        if key in _LISTS and _are_numbers(value):
            raise InputError(
                f"{path}: {key} may mean one trial or {len(value)}; write "
                f"'{','.join(map(str, value))}' for one, or {[[int(n)] for n in value]} for several"
            )
        if isinstance(value, dict):
            value = parse_distribution(value, f"{path}: {key}")
        axes[key] = value if isinstance(value, list) else [value]
    check_keys(grid, Settings.names(), path)
    return axes
