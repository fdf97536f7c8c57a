"""Absolute paths name people and projects, so only a run's manifest and log hold them."""

import re
from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath
from typing import Any

_START = r"(?<![^\s'\"(=,])"  # Of a word, so neither 8/255 nor s3://bucket/run.
_REFERENCES = re.compile(r",(?=[^,]*:)")  # Between two `file.py:name`.


class ShortPaths:
    """Writes each absolute path among `values` as its shortest end that no other has."""

    def __init__(self, values: Iterable[object]) -> None:
        texts = (text for v in values if isinstance(v, str) for text in _REFERENCES.split(v))
        parts = {text: PurePosixPath(text).parts for text in texts}
        self._ends: dict[str, str] = {}
        for path in sorted((v for v in parts if v.startswith("/")), key=len, reverse=True):
            own, others = parts[path], set(parts.values()) - {parts[path]}
            clear = (n for n in range(1, len(own)) if all(o[-n:] != own[-n:] for o in others))
            self._ends[path] = "/".join(own[1:][-next(clear, len(own)) :])

    def __call__(self, value: Any) -> Any:
        """Any other absolute path in a text keeps its last part."""
        if not (isinstance(value, str) and "/" in value):
            return value
        if value in self._ends:
            return self._ends[value]
        known = "|".join(re.escape(path.rstrip("/")) for path in self._ends if path.strip("/"))
        pattern = rf"{_START}(?:({known or '(?!)'})(?![\w-])|/(?:[^\s/]+/)+)"
        return re.sub(
            pattern, lambda m: self._ends.get(m[1]) or PurePosixPath(m[1] or "").name, value
        )

    def within(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {key: self(value) for key, value in values.items()}


def without_paths(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the values with each absolute path as its last part."""
    return {key: ShortPaths([value])(value) for key, value in values.items()}
