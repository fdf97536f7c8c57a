"""From a call's Python values to settings as a file would hold them."""

import os
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from fedrbn_ray.config.catalogue import METHODS
from fedrbn_ray.config.files import plain_key
from fedrbn_ray.config.schema import OWN
from fedrbn_ray.methods.base import Method
from fedrbn_ray.methods.registry import method_class
from fedrbn_ray.utils import plugins
from fedrbn_ray.utils.errors import InputError
from fedrbn_ray.utils.tracebacks import user_code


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
        with user_code(f"cannot load {value}"):
            return _send(plugins.find(value))
    if isinstance(value, str):  # A name means its file as it is now.
        plugins.forget(value)
    return _send(value) if callable(value) or isinstance(value, Method) else value


def _send(thing: Any) -> str:
    """Results are told apart by this name, so it must be this one thing's."""
    module, name = getattr(thing, "__module__", ""), getattr(thing, "__qualname__", "<>")
    # It is in no module if it came by value, as into a trial of the user's own Tuner.
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    if found is not thing and not (found is None and "<" not in name and _ray_worker()):
        raise InputError(
            "a method must be a class, and any other part a function, defined under a name "
            f"of its own at the top level; this {type(thing).__name__} is not"
        )
    if built_in := [short for short in METHODS if method_class(short) is thing]:
        return built_in[0]
    plugins.give(reference := f"{module}:{name}", thing)
    return reference


def _ray_worker() -> Any:
    """The module `ray`, if this is a task or an actor of the caller's own."""
    if not ((ray := sys.modules.get("ray")) and ray.is_initialized()):
        return None
    return ray if ray.get_runtime_context().worker.mode == ray.WORKER_MODE else None


def within_callers_task(values: dict[str, Any]) -> dict[str, Any]:
    """A trial of the caller's Tuner has reserved no room for actors, which would wait for ever."""
    if not (ray := _ray_worker()):
        return values
    implied: dict[str, Any] = {} if ray.get_gpu_ids() else {"gpus_per_actor": 0}
    return implied | values | {"backend": "local"}
