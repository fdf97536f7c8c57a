"""Space files: settings in which every list is an axis of a grid."""

import itertools
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedrbn_ray._errors import InputError, unknown
from fedrbn_ray._settings.reading import check_keys, read_mapping
from fedrbn_ray._settings.schema import Launch, Settings

MAX_TRIALS = 10_000

# A sweep loads its images once.
_NOT_AXES = ("data", "image_size")


@dataclass(frozen=True)
class Space:
    path: Path
    points: list[dict[str, Any]]

    @property
    def name(self) -> str:
        return self.path.stem

    @property
    def builtin(self) -> bool:
        return self.path in builtin_spaces().values()


def builtin_spaces() -> dict[str, Path]:
    here = Path(__file__).parent
    in_wheel, in_checkout = here / "tune_spaces", here.parents[1] / "tune_spaces"
    folder = in_wheel if in_wheel.is_dir() else in_checkout
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def load_space(name: str) -> Space:
    spaces = builtin_spaces()
    path = spaces.get(name, Path(name).expanduser())
    if not path.is_file():
        raise InputError(f"{unknown('space', name, spaces)}, or give the path of a space file")
    common = read_mapping(path)
    check_keys(common, [*Settings.names(), *Launch.names(), "grids"], path)
    grids = common.pop("grids", [{}])
    if not (grids and isinstance(grids, list) and all(isinstance(g, dict) for g in grids)):
        raise InputError(f"{path}: 'grids' must be a list whose entries hold settings")
    all_axes = [_axes(common | grid, path) for grid in grids]
    size = sum(math.prod(map(len, axes.values())) for axes in all_axes)
    if size > MAX_TRIALS:
        raise InputError(f"{path}: {size:,} trials, and a sweep may have {MAX_TRIALS:,}")
    points = [
        dict(zip(axes, values, strict=True))
        for axes in all_axes
        for values in itertools.product(*axes.values())
    ]
    for key in _NOT_AXES:
        if any(point.get(key) != points[0].get(key) for point in points):
            raise InputError(f"{path}: {key} must be the same in every trial of a sweep")
    return Space(path, points)


def _axes(grid: dict[str, Any], path: Path) -> dict[str, list[Any]]:
    for key, value in grid.items():
        if key in Launch.names():
            raise InputError(f"{path}: {key} is no part of a space; give it as a flag")
        if value == []:
            raise InputError(f"{path}: {key} has no values")
    check_keys(grid, Settings.names(), path)
    return {key: value if isinstance(value, list) else [value] for key, value in grid.items()}
