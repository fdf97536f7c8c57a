"""A digest of the user's source files. No comment, blank line or move changes it."""

import ast
import hashlib
import linecache
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from fedrbn_ray.utils.tracebacks import is_users_file

DIGEST_LENGTH = 20  # A shorter one was made by another rule, and cannot be compared.


def code_digest(files: Iterable[str], values: Iterable[object] = ()) -> str:
    """Returns that of these files or notebook cells, and of the user's files that they import."""
    trees, left = dict[str, str](), list(files)
    while left:
        if (file := left.pop()) not in trees:
            linecache.checkcache(file)
            source = "".join(linecache.getlines(file))
            try:
                trees[file] = ast.dump(tree := ast.parse(source))
                left += _imported(tree, Path(file).parent)
            except SyntaxError:  # An import that never runs may name such a file.
                trees[file] = source
    parts = sorted({*trees.values(), *map(ascii, values)})
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:DIGEST_LENGTH]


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
