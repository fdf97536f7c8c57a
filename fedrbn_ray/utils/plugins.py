"""The user's own methods and models, by their `module:name`.

They travel to the actors by value. So a file in the working directory, or a notebook's cell, works
on every node of a cluster, and an edit during a sweep does not reach its later trials.
"""

import importlib
import inspect
import io
import marshal
import os
import pickle
import sys
import typing
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import reduce
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NamedTuple

import cloudpickle

from fedrbn_ray.utils.code_digest import CodeDigest
from fedrbn_ray.utils.errors import InputError
from fedrbn_ray.utils.files import expanded
from fedrbn_ray.utils.tracebacks import is_users_file, user_code


class Plugin(NamedTuple):
    pickled: bytes | InputError  # The local back end does without.
    digest: str


class OwnCode(NamedTuple):
    """What an actor needs in order to run a trial's own code as the caller would."""

    plugins: Mapping[str, Plugin]
    directory: Path
    path: list[str]

    @classmethod
    def of(cls, names: Iterable[str]) -> "OwnCode":
        own = {name: plugin(name) for name in names if is_reference(name)}
        for each in own.values():
            if isinstance(each.pickled, InputError):
                raise each.pickled
        return cls(own, Path.cwd(), [str(Path(entry).absolute()) for entry in sys.path])

    def install(self) -> None:
        _plugins.update(self.plugins)
        if self.plugins and self.directory.is_dir():
            os.chdir(self.directory)
            sys.path += [entry for entry in self.path if entry not in sys.path]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.digest = CodeDigest()

    def persistent_id(self, thing: object) -> None:
        self.digest.add(thing)  # Pickle shows every object here.

    def reducer_override(self, thing: object) -> Any:
        if isinstance(thing, CodeType):  # cloudpickle would drop its file, which a traceback needs.
            return marshal.loads, (marshal.dumps(thing),)
        return super().reducer_override(thing)


_loaded: dict[str, Any] = {}
_plugins: dict[str, Plugin] = {}
# Passed as objects. They stay known, so that `evaluate` and `export` find a script's own model.
_given: set[str] = set()
_stale: dict[str, Path] = {}  # The files of the user's modules that predate the current call.


def is_reference(name: str) -> bool:
    return ":" in name


def load(reference: str, folder: Path | None = None) -> Any:
    """A file is looked for in `folder`, which is the working directory unless given."""
    if reference not in _loaded:
        with user_code(f"cannot load {reference}"):
            if sent := _plugins.get(reference):
                assert isinstance(sent.pickled, bytes)
                _loaded[reference] = pickle.loads(sent.pickled)
            else:
                _register(reference, find(reference, folder))
    return _loaded[reference]


def plugin(reference: str) -> Plugin:
    load(reference)
    return _plugins[reference]


def give(reference: str, thing: object) -> None:
    _register(reference, thing)
    _given.add(reference)


def forget(reference: str) -> None:
    _given.discard(reference)
    _loaded.pop(reference, None)
    _plugins.pop(reference, None)


@contextmanager
def files_read_anew() -> Iterator[None]:
    """In a notebook too, a name means its file as it is now. The caller's modules are put back."""
    for reference in _plugins.keys() - _given:
        forget(reference)
    path, modules = sys.path.copy(), _users_modules()
    _stale.update({name: Path(module.__file__ or "") for name, module in modules.items()})
    try:
        yield
    finally:
        _stale.clear()
        sys.modules.update(modules)
        sys.path[:] = path


def find(reference: str, folder: Path | None = None) -> Any:
    where, _, name = reference.rpartition(":")
    folder, file = folder or Path.cwd(), None
    if where.endswith(".py"):
        file = (folder / expanded(where)).resolve()
        if not file.is_file():
            raise InputError(f"there is no file {file}")
        folder, where = file.parent, file.stem
    for other, source in list(_stale.items()) if where != "__main__" else ():
        if source.is_relative_to(folder) or other.partition(".")[0] == where.partition(".")[0]:
            del _stale[other]
            sys.modules.pop(other, None)
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    try:
        module = importlib.import_module(where)
    finally:  # Last, so that it still serves late imports and hides no library.
        sys.path.remove(str(folder))
        if str(folder) not in sys.path:
            sys.path.append(str(folder))
    meant = file or folder / f"{where}.py"
    found = Path(getattr(module, "__file__", None) or "")
    if meant.is_file() and found.resolve() != meant.resolve():
        raise InputError(f"another module is called {where} already; rename {meant}")
    return reduce(getattr, name.split("."), module)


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


def _register(reference: str, thing: Any) -> None:
    """Pickles it at once, since running it may change its module's variables."""
    for base in thing.__mro__ if inspect.isclass(thing) else ():
        # As text, they could be read only where their module is.
        if any(isinstance(hint, str) for hint in inspect.get_annotations(base).values()):
            base.__annotations__ = annotations(base)
    pickled: bytes | InputError
    pickler = _Pickler(file := io.BytesIO())
    try:
        with user_code(f"cannot send {reference} to the actors"), _by_value(_users_modules()):
            pickler.dump(thing)
        pickled = file.getvalue()
    except InputError as error:
        pickled = error
    pickler.digest.add(getattr(thing, "__qualname__", None))
    digest = pickler.digest.of(getattr(inspect.getmodule(thing), "__file__", None))
    _loaded[reference], _plugins[reference] = thing, Plugin(pickled, digest)


def _users_modules() -> dict[str, ModuleType]:
    return {
        name: module
        for name, module in sys.modules.copy().items()
        if type(module) is ModuleType
        and name == module.__name__ != "__main__"
        and is_users_file(vars(module).get("__file__") or "")
    }


@contextmanager
def _by_value(modules: Mapping[str, ModuleType]) -> Iterator[None]:
    with ExitStack() as stack:
        for module in modules.values():
            if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield
