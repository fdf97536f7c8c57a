"""Reading a YAML or JSON file of settings, where no key may be lost or misread."""

import json
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import yaml

from fedrbn_ray._errors import InputError, unknown
from fedrbn_ray._settings.schema import OWN


def plain_key(written: object) -> str:
    return str(written).strip().lower().replace("-", "_")


def _mapping(pairs: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for written, value in pairs:
        key = plain_key(written)
        if key in mapping:
            raise ValueError(f"{written!r} is set twice")
        mapping[key] = value
    return mapping


class _Loader(yaml.BaseLoader):
    """Leaves scalars as text, read like flags: YAML 1.1 makes 8 of `010` and False of `no`."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        return _mapping(self.construct_pairs(node, deep=True))


def _parse(content: bytes) -> Any:
    utf16 = content.startswith((b"\xff\xfe", b"\xfe\xff"))
    text = content.decode("utf-16" if utf16 else "utf-8-sig").replace("\N{NO-BREAK SPACE}", " ")
    try:
        return json.loads(text, object_pairs_hook=_mapping)
    except json.JSONDecodeError:
        pass
    # YAML reads `[0,25, 0,5]` as four numbers.
    if match := re.search(r"^[^#\n]*\[[^#\n]*(\d,\d+, |, \d+,\d)", text, re.MULTILINE):
        raise ValueError(
            f"line {_line(match)}: write decimals with a point, and a space after each comma"
        )
    # An editor may show a tab at any width, so the nesting that was meant cannot be known.
    if match := re.search(r"^ *\t[ \t]*[^\s#]", text, re.MULTILINE):
        raise ValueError(f"line {_line(match)}: indent with spaces, not tabs")
    return yaml.load(text.replace("\t", " "), _Loader)


def _line(match: re.Match[str]) -> int:
    return match.string.count("\n", 0, match.start()) + 1


def read_mapping(path: Path) -> dict[str, Any]:
    try:
        content = _parse(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = f" line {error.problem_mark.line + 1}:" if error.problem_mark else ""
        raise InputError(f"{path}:{line} not valid YAML: {error.problem}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{path}: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path}: expected lines of the form 'setting: value'")
    return content


def check_keys(mapping: dict[str, Any], known: Collection[str], path: object) -> None:
    for key in mapping:
        if key not in known and not key.startswith(OWN):
            raise InputError(f"{path}: {unknown('setting', key, known)}")
