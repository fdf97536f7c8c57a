"""A digest of the user's source files and their values. No comment or move changes it."""

import ast
import hashlib
import linecache
import marshal
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType
from typing import Any

import numpy as np

from fedrbn_ray.utils.tracebacks import is_users_file

DIGEST_LENGTH = 20  # A shorter one was made by another rule, and cannot be compared.


class CodeDigest:
    """It is shown all that is sent to the actors: code, and the values that the code uses."""

    def __init__(self) -> None:
        self._values, self._texts, self._key = hashlib.sha256(), set[str](), ""
        self._compiled: dict[str, set[CodeType]] = {}  # By file or notebook cell.

    def add(self, thing: Any) -> None:
        # Python's own entries, such as `__file__`, say only where the code lies.
        key, self._key = self._key, thing if isinstance(thing, str) else ""
        if key.startswith("__") and key.endswith("__"):
            return
        if isinstance(thing, CodeType):
            if (file := thing.co_filename) not in self._compiled:
                self._compiled[file] = _compiled(file)
            if thing not in self._compiled[file]:  # It has no source, or that has been edited.
                self._values.update(marshal.dumps(thing, 2))
        elif isinstance(thing, str):  # Neither a path, nor cloudpickle's random name for a class.
            self._texts |= set() if re.search("/|^[0-9a-f]{32}$", thing) else {thing}
        elif isinstance(thing, int | float):
            self._values.update(ascii(thing).encode())
        elif hasattr(type(thing), "__array__"):
            self._values.update(ascii(_numbers(thing)).encode())

    def of(self, home: str | None) -> str:
        """The `home` file counts even if it is installed, and so do the user's that it imports."""
        own = (file for file in self._compiled if is_users_file(file) or not file.endswith(".py"))
        trees, left = dict[str, str](), [*own, *filter(None, [home])]
        while left:
            if (file := left.pop()) not in trees:
                try:
                    trees[file] = ast.dump(tree := ast.parse(_source(file)))
                    left += _imported(tree, Path(file).parent)
                except SyntaxError:  # An import that never runs may name such a file.
                    trees[file] = _source(file)
        parts = sorted({*trees.values(), *self._texts}), self._values.hexdigest()
        return hashlib.sha256(ascii(parts).encode()).hexdigest()[:DIGEST_LENGTH]


def _numbers(array: Any) -> object:
    with suppress(Exception):  # Not every tensor or table converts.
        values = np.asarray(
            array.detach().double().cpu() if hasattr(array, "detach") else array, float
        )
        return hashlib.sha256(values.tobytes()).hexdigest()
    return None


def _source(file: str) -> str:
    linecache.checkcache(file)
    return "".join(linecache.getlines(file))


def _compiled(file: str) -> set[CodeType]:
    """Returns all the code that the file would give if it were run now."""
    found = []
    with suppress(SyntaxError):
        found.append(compile(_source(file), file, "exec", dont_inherit=True))
    for code in found:
        found += [each for each in code.co_consts if isinstance(each, CodeType)]
    return set(found)


def _imported(tree: ast.AST, folder: Path) -> Iterator[str]:
    """Yields the user's files that any import statement names, even within a function."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            package, level = getattr(node, "module", None) or "", getattr(node, "level", 0)
            roots = [str(folder) + "/.." * (level - 1), *([] if level else sys.path)]
            for alias in node.names:
                parts = f"{package}.{alias.name}".strip(".").split(".")
                for end in range(1, len(parts) + 1):
                    yield from _first_file(roots, parts[:end])


def _first_file(roots: Iterable[str], module: list[str]) -> list[str]:
    paths = (Path(root, *module) for root in roots)
    files = (file for path in paths for file in (path / "__init__.py", Path(f"{path}.py")))
    found = next((str(file.resolve()) for file in files if file.is_file()), "")
    return [found] if is_users_file(found) else []
