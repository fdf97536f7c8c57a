"""A digest of the user's own class or function, and of all their own code that it names.

It is of compiled code, which a notebook has too. So a comment, a move or a neighbour in the file
does not change it, and another minor release of Python does.
"""

import dis
import hashlib
import inspect
import sys
import sysconfig
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

_OURS = (sysconfig.get_path("stdlib"), f"{Path(__file__).parent}/")


def is_users_file(file: str) -> bool:
    """Whether no installation holds it, so that another machine cannot be expected to."""
    return file.endswith(".py") and "-packages/" not in file and not file.startswith(_OURS)


def is_users(module: object) -> bool:
    if type(module) is not ModuleType or sys.modules.get(module.__name__) is not module:
        return False
    return module.__name__ == "__main__" or is_users_file(vars(module).get("__file__") or "")


def digest(thing: Any) -> str:
    parts = _Walk(getattr(thing, "__module__", ""))(thing)
    return hashlib.sha256(ascii(list(parts)).encode()).hexdigest()[:12]


def names_used(thing: Any) -> set[str]:
    """Every variable and attribute that its code names."""
    walk = _Walk(thing.__module__)
    deque(walk(thing), maxlen=0)
    return walk.names


class _Walk:
    def __init__(self, home: str) -> None:
        self._home = home  # Followed even if it is installed.
        self.names: set[str] = set()
        self._seen: dict[int, object] = {}

    def __call__(self, thing: Any) -> Iterator[object]:
        if isinstance(thing, int | float | str | bytes | None):
            yield thing
        elif isinstance(thing, set | frozenset):
            yield sorted(ascii(each) for each in thing if isinstance(each, int | float | str))
        elif isinstance(thing, FunctionType) and hasattr(thing, "__wrapped__"):
            yield from self(thing.__wrapped__)
        elif isinstance(thing, type | FunctionType):
            yield thing.__qualname__
            own = thing.__module__ == self._home or is_users(sys.modules.get(thing.__module__))
            if own and self._is_new(thing):
                yield from self(
                    _of_class(thing) if isinstance(thing, type) else _of_function(thing)
                )
        elif isinstance(thing, tuple) or (isinstance(thing, list | dict) and self._is_new(thing)):
            for each in thing.items() if isinstance(thing, dict) else thing:
                yield from self(each)
        elif isinstance(thing, CodeType):
            self.names.update(thing.co_names)
            yield from self((thing.co_code, thing.co_consts, thing.co_names))
            yield from _imported_files(thing)
        elif isinstance(thing, partial):
            yield from self((thing.func, thing.args, thing.keywords))
        elif isinstance(thing, staticmethod | classmethod | property):
            yield from self(thing.fget if isinstance(thing, property) else thing.__func__)
        else:
            yield type(thing).__name__

    def _is_new(self, thing: object) -> bool:
        new = id(thing) not in self._seen
        self._seen[id(thing)] = thing
        return new


def _of_class(kind: type) -> tuple[Any, ...]:
    # Python's own entries hold the file's name and lines.
    members = (
        m for m in vars(kind).items() if not m[0].startswith("__") or inspect.isfunction(m[1])
    )
    return *kind.__bases__, *sorted(members, key=lambda member: member[0])


def _of_function(function: FunctionType) -> tuple[Any, ...]:
    names, named = sorted(set(_names(function.__code__))), []
    for value in (function.__globals__[name] for name in names if name in function.__globals__):
        named += [vars(value).get(name) for name in names] if is_users(value) else [value]
    held = [cell.cell_contents for cell in function.__closure__ or ()]
    return function.__code__, function.__defaults__, function.__kwdefaults__, named, held


def _imported_files(code: CodeType) -> Iterator[bytes]:
    """The user's own that a function imports as it runs. They are not imported for this."""
    for name in (i.argval for i in dis.get_instructions(code) if i.opname == "IMPORT_NAME"):
        top, *rest = name.split(".")
        with suppress(ImportError, ValueError, OSError):
            file = Path(getattr(find_spec(top), "origin", None) or "")
            file = file.parent.joinpath(*rest).with_suffix(".py") if rest else file
            if is_users_file(str(file)):
                yield file.read_bytes()


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)
