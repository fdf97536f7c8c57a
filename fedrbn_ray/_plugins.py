"""The user's own methods and models, by their `module:name`.

They travel to the actors by value. So a file in the working directory, or a notebook's cell, works
on every node of a cluster, and an edit during a sweep does not reach its later trials.
"""

import importlib
import inspect
import pickle
import sys
import traceback
import typing
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle

from fedrbn_ray._code_digest import digest, is_users, is_users_file
from fedrbn_ray._errors import InputError
from fedrbn_ray._files import expanded


class Plugin(NamedTuple):
    pickled: bytes
    digest: str  # Of its code.


_loaded: dict[str, Any] = {}
_installed: dict[str, Plugin] = {}


def is_reference(name: str) -> bool:
    return ":" in name


def install(plugins: Mapping[str, Plugin]) -> None:
    """From here on, this process takes these names from another process, and not from files."""
    _installed.update(plugins)


def load(reference: str, folder: Path | None = None) -> Any:
    """A file is looked for in `folder`, which is the working directory unless given."""
    if reference not in _loaded:
        with blaming(f"cannot load {reference}"):
            if reference in _installed:
                _loaded[reference] = pickle.loads(_installed[reference].pickled)
            else:
                # At once, since running it may change its module's variables.
                _installed[reference] = pack(reference, found := find(reference, folder))
                _loaded[reference] = found
    return _loaded[reference]


def find(reference: str, folder: Path | None = None) -> Any:
    where, _, name = reference.rpartition(":")
    folder, file = folder or Path.cwd(), None
    if where.endswith(".py"):
        file = (folder / expanded(where)).resolve()
        if not file.is_file():
            raise InputError(f"there is no file {file}")
        folder, where = file.parent, file.stem
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    try:
        module = importlib.import_module(where)
    finally:  # Last, so that it still serves late imports and hides no library.
        sys.path.remove(str(folder))
        if str(folder) not in sys.path:
            sys.path.append(str(folder))
    meant = file or folder / f"{where}.py"
    if (
        meant.is_file()
        and Path(getattr(module, "__file__", None) or "").resolve() != meant.resolve()
    ):
        raise InputError(f"another module is called {where} already; rename {meant}")
    return reduce(getattr, name.split("."), module)


def packed(references: Iterable[str]) -> dict[str, Plugin]:
    own = dict.fromkeys(filter(is_reference, references))
    for reference in own:
        load(reference)
    return {reference: _installed[reference] for reference in own}


def annotations(kind: type) -> dict[str, Any]:
    """The class's own. One that is text is evaluated, or else is the type of its value."""
    hints = inspect.get_annotations(kind)
    for name, hint in hints.items():
        if isinstance(hint, str):
            holder = type("_", (), {"__annotations__": {name: hint}, "__module__": kind.__module__})
            hints[name] = type(getattr(kind, name, None))
            with suppress(NameError):
                hints |= typing.get_type_hints(holder, include_extras=True)
    return hints


def digest_of(reference: str) -> str:
    return packed([reference])[reference].digest


def pack(reference: str, thing: object) -> Plugin:
    for base in thing.__mro__ if inspect.isclass(thing) else ():
        # As text, they could be read only where their module is.
        if any(isinstance(hint, str) for hint in inspect.get_annotations(base).values()):
            base.__annotations__ = annotations(base)
    local = [
        module
        for module in list(sys.modules.values())
        if is_users(module) and module.__name__ != "__main__"
    ]
    added = [m for m in local if m.__name__ not in cloudpickle.list_registry_pickle_by_value()]
    for module in added:
        cloudpickle.register_pickle_by_value(module)
    try:
        with blaming(f"cannot send {reference} to the actors"):
            return Plugin(cloudpickle.dumps(thing), digest(thing))
    finally:
        for module in {module.__name__: module for module in added}.values():
            cloudpickle.unregister_pickle_by_value(module)


def place(error: BaseException) -> str:
    """The last line of the user's own code that an error passed through."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if is_users_file(f.filename)]
    return f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""


@contextmanager
def blaming(what: str) -> Iterator[None]:
    """The user's code may raise anything, or exit."""
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"{what}: {type(error).__name__}: {error}{place(error)}") from None
