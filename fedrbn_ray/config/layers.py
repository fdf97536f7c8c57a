"""Checking settings that come from several places, and naming the place of a bad one."""

import reprlib
from collections.abc import Container, Sequence
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel, ValidationError

from fedrbn_ray.config.values import validation_problem
from fedrbn_ray.utils.errors import InputError, unknown

_Model = TypeVar("_Model", bound=BaseModel)
FLAGS, ARGUMENTS = "flags", "arguments"


class Layer(NamedTuple):
    values: dict[str, Any]
    source: str = FLAGS  # Or `ARGUMENTS` of a Python call, or a file's name.


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def validate(model: type[_Model], layers: Sequence[Layer], without: Container[str] = ()) -> _Model:
    """A later layer beats an earlier one."""
    winner = {key: layer for layer in layers for key in layer.values if key not in without}
    try:
        return model.model_validate({key: layer.values[key] for key, layer in winner.items()})
    except ValidationError as errors:
        error, problem = errors.errors()[0], validation_problem(errors)
    if not error["loc"]:
        raise InputError(problem)
    key = str(error["loc"][0])
    source = winner[key].source
    where = {FLAGS: flag(key), ARGUMENTS: key}.get(source, f"{source}: {key}")
    if error["type"] == "extra_forbidden":
        raise InputError(unknown("setting", key, model.model_fields))
    if problem.startswith("unknown"):
        raise InputError(f"{where}: {problem}")
    raise InputError(f"{where} is {reprlib.repr(winner[key].values[key])}, but {problem}")
