"""From a call's Python values to settings as a file would hold them."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import reduce
from typing import Any

import numpy as np

from fedrbn_ray import _plugins
from fedrbn_ray._errors import InputError
from fedrbn_ray._methods.base import Method
from fedrbn_ray._settings.catalogue import METHODS
from fedrbn_ray._settings.reading import plain_key
from fedrbn_ray._settings.schema import OWN

# All that was given in this process, so that `evaluate` and `export` find a script's own model.
sent: dict[str, _plugins.Plugin] = {}


@contextmanager
def as_value_error() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise ValueError(str(error)) from None


def plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        values = {plain_key(key): plain(each) for key, each in value.items()}
        if len(values) < len(value):
            raise InputError(f"one of {', '.join(map(str, value))} is set twice")
        own = values.pop("method_settings", {})
        if not isinstance(own, dict):
            raise InputError("method_settings must be a dict, as in {'beta': 6}")
        return values | {OWN + name: each for name, each in own.items()}
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, list | tuple | range):
        return [plain(each) for each in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, str) and value.startswith("__main__:"):
        with _plugins.blaming(f"cannot load {value}"):
            return _send(_plugins.find(value))
    if isinstance(value, str):  # A name means its file as it is now.
        sent.pop(value, None)
    return _send(value) if callable(value) or isinstance(value, Method) else value


def _send(thing: Any) -> str:
    """Results are told apart by this name, so it must be this one thing's."""
    module, name = getattr(thing, "__module__", ""), getattr(thing, "__qualname__", "")
    found = reduce(
        lambda at, part: getattr(at, part, None), name.split("."), sys.modules.get(module)
    )
    if found is not thing:
        raise InputError(
            "a method must be a class, and a model a function of num_classes, defined under a name "
            f"of its own at the top level; this {type(thing).__name__} is not"
        )
    reference = f"{module}:{name}"
    if built_in := [short for short, path in METHODS.items() if path == reference]:
        return built_in[0]
    sent[reference] = _plugins.pack(reference, thing)
    return reference


def with_callers_ray(values: dict[str, Any]) -> dict[str, Any]:
    ray = sys.modules.get("ray")
    if ray and ray.is_initialized():
        return {"address": ray.get_runtime_context().gcs_address} | values
    return values
