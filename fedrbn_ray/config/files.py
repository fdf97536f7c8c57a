"""Reading a YAML or JSON file of settings, where no key may be lost or misread."""

import json
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any

import yaml

from fedrbn_ray.config.schema import OWN, Settings
from fedrbn_ray.utils.errors import InputError, unknown
from fedrbn_ray.utils.files import expanded

MAX_BYTES, MAX_DEPTH = 250_000, 16
_COMMAS = "write decimals with a point, and a space after each comma"
_DECIMAL = r"-?\d+,\d+([eE][-+]?\d+|%|/\d+)?"
_DECIMALS = re.compile(rf"^{_DECIMAL}(,{_DECIMAL})*$|(^|,)0,\d+(,|$)")
_TWO_ENDS = ("uniform", "log_uniform", "loguniform", "integer")
_NO_DECIMALS = {
    name for name, f in Settings.model_fields.items() if "float" not in str(f.annotation)
}


def plain_key(written: object) -> str:
    return str(written).strip().lower().replace("-", "_").removesuffix("_")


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

    def construct_document(self, node: yaml.Node) -> Any:
        _check_commas(node, "", set())
        return super().construct_document(node)


def _check_commas(node: Any, setting: str, seen: set[yaml.Node]) -> None:
    """YAML reads `[0,0005]` as two numbers, and much of the world as one."""
    if isinstance(node, yaml.ScalarNode) or node in seen:
        return
    seen.add(node)
    for each in node.value:
        key, value = (plain_key(each[0].value), each[1]) if isinstance(each, tuple) else ("", each)
        ends = value.value if key in _TWO_ENDS and isinstance(value, yaml.SequenceNode) else ()
        if not ends or re.match(r"0\d", str(ends[-1].value)):
            _check_commas(value, setting if key in ("", "choice", *_TWO_ENDS) else key, seen)
    if isinstance(node, yaml.SequenceNode) and setting not in _NO_DECIMALS:
        text, end = "", -2
        for item in (item for item in node.value if isinstance(item, yaml.ScalarNode)):
            text += ("," if item.start_mark.index == end + 1 else " ") + item.value
            end = item.end_mark.index
        for run in (run for run in text.split() if _DECIMALS.search(run)):
            if not (run == "0,1" and setting in ("lambda", "at_ratio")):  # Their whole range.
                raise ValueError(f"line {node.start_mark.line + 1}: {run} is ambiguous; {_COMMAS}")


def _parse(content: bytes) -> Any:
    if len(content) > MAX_BYTES:
        raise ValueError(f"a settings file may have {MAX_BYTES:,} bytes, and this has more")
    text = content.decode(json.detect_encoding(content)).replace("\N{NO-BREAK SPACE}", " ")
    # Before parsing, which takes the square of the depth.
    if max(accumulate((char in "[{") - (char in "]}") for char in text), default=0) > MAX_DEPTH:
        raise RecursionError
    with suppress(json.JSONDecodeError):
        return json.loads(text, object_pairs_hook=_mapping)
    # YAML reads `[0,25, 0,5]` as four numbers.
    if match := re.search(r"^[^#\n\[]*\[[^#\n]*(\d,\d+, |, \d+,\d)", text, re.MULTILINE):
        raise ValueError(f"line {_line(match)}: {_COMMAS}")
    if not (match := re.search(r"^ *\t[ \t]*[^\s#]", text, re.MULTILINE)):
        return yaml.load(text.replace("\t", " "), _Loader)
    # An editor may show a tab at any width. All that make YAML of it must agree on the nesting.
    readings = []
    for width in (2, 4, 8):
        with suppress(yaml.YAMLError):
            readings.append(_bounded(yaml.load(text.expandtabs(width), _Loader)))
    if not readings or any(reading != readings[0] for reading in readings):
        raise ValueError(f"line {_line(match)}: indent with spaces, not tabs")
    return readings[0]


def _bounded(content: Any) -> Any:
    """YAML's aliases can make a small file hold billions of values."""
    level, values = [content], 0
    for _ in range(MAX_DEPTH):
        holders = [value for value in level if isinstance(value, dict | list)]
        if (values := values + sum(map(len, holders))) > MAX_BYTES:
            raise ValueError(f"its aliases make more than {MAX_BYTES:,} values")
        level = [v for each in holders for v in (each.values() if isinstance(each, dict) else each)]
    if any(isinstance(value, dict | list) for value in level):
        raise RecursionError
    return content


def _line(match: re.Match[str]) -> int:
    return match.string.count("\n", 0, match.start()) + 1


def read_mapping(path: Path) -> dict[str, Any]:
    try:
        with expanded(path).open("rb") as file:
            content = _bounded(_parse(file.read(MAX_BYTES + 1)))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = f" line {error.problem_mark.line + 1}:" if error.problem_mark else ""
        raise InputError(f"{path}:{line} not valid YAML: {error.problem}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text") from None
    except RecursionError:
        raise InputError(f"{path}: settings may be nested {MAX_DEPTH} deep at most") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{path}: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path}: expected lines of the form 'setting: value'")
    return content


def check_keys(mapping: dict[str, Any], known: Collection[str], path: object) -> None:
    for key in mapping:
        if key == "seeds":
            raise InputError(f"{path}: seeds is no setting; give tune the flag --seeds")
        if key not in known and not key.startswith(OWN):
            own = f"; a method's own is {OWN}{key}, or in method_settings"
            raise InputError(f"{path}: {unknown('setting', key, known)}{own}")
