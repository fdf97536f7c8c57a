"""Layering: a flag beats the settings file, which beats the space, which beats the preset."""

import reprlib
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pydantic import ValidationError

from fedrbn_ray._errors import InputError
from fedrbn_ray._settings.presets import PRESETS
from fedrbn_ray._settings.reading import check_keys, read_mapping
from fedrbn_ray._settings.schema import Launch, Settings
from fedrbn_ray._settings.spaces import MAX_TRIALS, Space

_Model = TypeVar("_Model", Launch, Settings)


class _Layer(NamedTuple):
    values: dict[str, Any]
    file: Path | None = None


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def resolve(
    flags: dict[str, Any], config: Path | None = None, space: Space | None = None, seeds: int = 1
) -> tuple[Launch, list[Settings]]:
    """The launch options, and the settings of every point of the space with every seed."""
    given = [_Layer(flags)]
    if config is not None:
        given.insert(0, _Layer(read_mapping(config), config))
        check_keys(given[0].values, Settings.names() + Launch.names(), config)
    launch = _validate(Launch, given)
    preset = _Layer(PRESETS[launch.preset])
    points = [_Layer(point, space.path) for point in space.points] if space else [_Layer({})]
    trials = [_validate(Settings, [preset, point, *given]) for point in points]

    if seeds < 1:
        raise InputError(f"--seeds must be 1 or more, not {seeds}")
    if seeds > 1 and len({trial.seed for trial in trials}) > 1:
        raise InputError("the space sweeps seed already, so --seeds cannot be added to it")
    if len(trials) * seeds > MAX_TRIALS:
        raise InputError(f"{len(trials) * seeds:,} trials, and a sweep may have {MAX_TRIALS:,}")
    return launch, [
        trial.model_copy(update={"seed": trial.seed + offset})
        for trial in trials
        for offset in range(seeds)
    ]


def _validate(model: type[_Model], layers: list[_Layer]) -> _Model:
    others = set(Settings.names() + Launch.names()) - set(model.names())
    winner = {key: layer for layer in layers for key in layer.values if key not in others}
    try:
        return model.model_validate({key: layer.values[key] for key, layer in winner.items()})
    except ValidationError as errors:
        error = errors.errors()[0]
    problem = error["msg"].removeprefix("Value error, ").replace("Input should", "must")
    if error["type"] == "string_too_short":
        problem = "must not be empty"
    if not error["loc"]:
        raise InputError(problem)
    key = str(error["loc"][0])
    where = f"{winner[key].file}: {key}" if winner[key].file else flag(key)
    if problem.startswith("unknown"):
        raise InputError(f"{where}: {problem}")
    raise InputError(f"{where} is {reprlib.repr(winner[key].values[key])}, but {problem}")
