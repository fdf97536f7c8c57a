"""The user's own methods and models, by their `module:name`.

They travel to the actors by value. So a file in the working directory, or a notebook's cell, works
on every node of a cluster, and an edit during a sweep does not reach its later trials.
"""

import hashlib
import importlib
import inspect
import pickle
import sys
import sysconfig
import traceback
import typing
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import cloudpickle

from fedrbn_ray._errors import InputError
from fedrbn_ray._files import expanded

_OURS = Path(__file__).parent


class Plugin(NamedTuple):
    pickled: bytes
    digest: str  # Of its source.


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
                _loaded[reference] = find(reference, folder)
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
    return {
        reference: _installed.get(reference) or pack(reference, load(reference))
        for reference in dict.fromkeys(filter(is_reference, references))
    }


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
    return _installed[reference].digest if reference in _installed else _digest(load(reference))


def pack(reference: str, thing: object) -> Plugin:
    for base in thing.__mro__ if inspect.isclass(thing) else ():
        # As text, they could be read only where their module is.
        if any(isinstance(hint, str) for hint in inspect.get_annotations(base).values()):
            base.__annotations__ = annotations(base)
    local = [module for module in list(sys.modules.values()) if _is_users(module)]
    added = [m for m in local if m.__name__ not in cloudpickle.list_registry_pickle_by_value()]
    for module in added:
        cloudpickle.register_pickle_by_value(module)
    try:
        with blaming(f"cannot send {reference} to the actors"):
            return Plugin(cloudpickle.dumps(thing), _digest(thing))
    finally:
        for module in {module.__name__: module for module in added}.values():
            cloudpickle.unregister_pickle_by_value(module)


def _digest(thing: Any) -> str:
    """Of the file that defines it. In a script or a notebook, which hold much else, of itself."""
    source = ""
    with suppress(OSError, TypeError):
        module = inspect.getmodule(thing)
        parts = [module] if module and module.__name__ != "__main__" else [thing]
        if inspect.isclass(parts[0]):  # A notebook keeps the source of functions alone.
            parts = list(filter(inspect.isfunction, vars(thing).values()))
        source = "".join(inspect.getsource(part) for part in parts if part)
    return hashlib.sha256(source.encode()).hexdigest()[:12] if source else "unknown"


def _is_users(module: object) -> bool:
    if type(module) is not ModuleType or sys.modules.get(module.__name__) is not module:
        return False
    return module.__name__ != "__main__" and _is_users_file(vars(module).get("__file__") or "")


def _is_users_file(file: str) -> bool:
    """Whether no installation holds it, so that another machine cannot be expected to."""
    installed = "-packages/" in file or file.startswith((sysconfig.get_path("stdlib"), f"{_OURS}/"))
    return file.endswith(".py") and not installed


def place(error: BaseException) -> str:
    """The last line of the user's own code that an error passed through."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if _is_users_file(f.filename)]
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
