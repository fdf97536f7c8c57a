"""A digest of the code that cloudpickle would send with the user's class or function.

It is of compiled code, which a notebook has too, and which no comment or move changes.
"""

import dis
import hashlib
import io
import sys
from functools import partial
from pathlib import Path
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from fedrbn_ray.utils.tracebacks import is_users_file

DIGEST_LENGTH = 16  # Releases up to 0.4 made 12 digits, by another rule.
_OPENED = (type, FunctionType, CodeType, ModuleType, CellType, dict, list, tuple, partial)
_KEPT = ("__defaults__", "__closure__")
_WRAPPERS = (staticmethod, classmethod, property)


class CodeReader(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, thing: object) -> None:
        super().__init__(io.BytesIO())
        self._parts: set[str] = set()
        self.names: set[str] = set()  # That a function of another name refers to.
        self.dump(thing)

    @property
    def digest(self) -> str:
        return hashlib.sha256("".join(sorted(self._parts)).encode()).hexdigest()[:DIGEST_LENGTH]

    def persistent_id(self, thing: object) -> str | None:
        """Pickle shows every object here, and opens those that get no id."""
        if isinstance(thing, CodeType):
            self.names |= set(thing.co_names) - {thing.co_name}
            self._add(thing.co_qualname, thing.co_code, thing.co_names, thing.co_consts)
            for step in dis.get_instructions(thing):
                if step.opname == "IMPORT_NAME":
                    self._add(_users_source(step.argval, Path(thing.co_filename).parent))
        elif isinstance(thing, dict):  # Python's own entries hold the file's name and lines.
            for key, value in thing.items():
                if key in _KEPT or not str(key).startswith(("__", "_cloudp")):
                    self._add(key, value)
        elif isinstance(thing, type | partial):
            self._add(thing, getattr(thing, "__bases__", ()))
        return None if isinstance(thing, _OPENED + _WRAPPERS) else "closed"

    def _add(self, *parts: object) -> None:
        self._parts.add(ascii(_plain(parts)))


def _users_source(module: str, beside: Path) -> list[bytes]:
    files = (Path(folder, f"{module.replace('.', '/')}.py") for folder in [str(beside), *sys.path])
    return [file.read_bytes() for file in files if is_users_file(str(file)) and file.is_file()][:1]


def _plain(value: Any) -> object:
    if isinstance(value, int | float | str | bytes):
        return value
    if isinstance(value, tuple | list):
        return [_plain(each) for each in value]
    if isinstance(value, set | frozenset):
        return sorted(ascii(_plain(each)) for each in value)
    if isinstance(value, CellType):
        return _plain(value.cell_contents)
    if isinstance(value, partial):
        return _plain((value.func, value.args))
    return getattr(value, "__qualname__", type(value).__name__)
