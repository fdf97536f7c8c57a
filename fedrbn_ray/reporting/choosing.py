"""Rows that the user chooses with words such as `fedrbn lambda=0.5`, to keep, name or compare."""

import math
import shlex
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from fedrbn_ray.config.files import plain_key
from fedrbn_ray.config.schema import OWN
from fedrbn_ray.config.values import parse_real
from fedrbn_ray.config.wording import value_text
from fedrbn_ray.reporting.configurations import Configuration, Name, varied
from fedrbn_ray.reporting.labels import SYMBOLS, method_name
from fedrbn_ray.utils.errors import InputError, unknown
from fedrbn_ray.utils.text import listed

Pairs = Sequence[Sequence[str]]
_BY_SYMBOL = {symbol: name for name, symbol in SYMBOLS.items()}


class Chosen(NamedTuple):
    configs: list[Configuration]
    settings: frozenset[str]  # Those that the words fix.


def choose(configs: Sequence[Configuration], words: str, flag: str) -> Chosen:
    """Returns the rows that the words fit, or that have them as the name that the user gave."""
    named = [(c, c.name) for c in configs if c.name and c.name.text == words]
    if named:
        return Chosen([config for config, _ in named], named[0][1].stands_for)
    try:
        terms = [term.partition("=") for term in shlex.split(words)]
    except ValueError:
        terms = []
    if not terms:
        raise InputError(f"{flag} cannot read {words!r}; write a row as in 'fedrbn lambda=0.5'")
    found, fixed = list(configs), set()
    for key, is_setting, value in terms:
        if not is_setting:
            key, value = "method", key
        key = setting_named(configs, key, flag)
        there = dict.fromkeys(
            value_text(key, c.settings[key]) for c in found if c.settings[key] is not None
        )
        if not (found := [c for c in found if _is(key, c.settings[key], value)]):
            have = f"those rows have {listed([*there])}" if there else "those rows do not read it"
            raise InputError(f"{flag} {words!r} fits no row with the {key} {value}; {have}")
        fixed.add(key)
    return Chosen(found, frozenset(fixed))


def setting_named(configs: Sequence[Configuration], typed: str, flag: str) -> str:
    key, known = _BY_SYMBOL.get(typed) or plain_key(typed), configs[0].settings
    if (key := key if key in known or OWN + key not in known else OWN + key) not in known:
        if key == "seed":
            raise InputError(f"{flag} cannot take the seed, as a row holds all of its seeds")
        advice = f"the rows differ in {listed(varied(configs)) or 'nothing'}"
        raise InputError(f"{flag} has an {unknown('setting', key, known, advice)}")
    return key


def kept(configs: Sequence[Configuration], where: Sequence[str]) -> set[Configuration]:
    """Returns the rows that have one of the values given for each setting, or do not read it."""
    fitting: dict[str, set[Configuration]] = {}
    for term in where:
        if "=" not in term:
            raise InputError(f"--where is {term!r}, but must be KEY=VALUE, as in method=fedrbn")
        found, (key,) = choose(configs, shlex.quote(term), "--where")
        fitting.setdefault(key, set()).update(found)
    rows = {c for c in configs if all(c in f or c.settings[k] is None for k, f in fitting.items())}
    if not all(each & rows for each in fitting.values()):
        raise InputError(f"--where fits no row with all of {listed(where)}")
    return rows


def _is(key: str, value: Any, typed: str) -> bool:
    if typed.startswith("/"):  # Rows have only the end of an absolute path.
        return typed.rstrip("/").endswith(f"/{value}")
    if key == "method":
        spellings = value, method_name(value), value.rpartition(":")[2]
        return typed.lower() in map(str.lower, spellings)
    if isinstance(value, int | float) and not isinstance(value, bool):
        with suppress(ValueError):
            return math.isclose(parse_real(typed), value)
    return value is not None and str(value) in (typed, typed.title())


def give_names(configs: list[Configuration], names: Pairs) -> None:
    """Named rows come first, in the order of their names. Of two, the more exact one counts."""
    chosen = [choose(configs, words, "--name") for words, _ in names]
    for place in sorted(range(len(names)), key=lambda k: len(chosen[k].settings)):
        if not (text := names[place][1].strip()):
            raise InputError(f"--name {names[place][0]!r} has an empty name")
        for config in chosen[place].configs:
            config.name = Name(text, chosen[place].settings, place)
    configs.sort(key=lambda config: config.name.place if config.name else len(names))
    taken: dict[object, Configuration] = {}
    for config in configs:
        if config.name:
            told = {"method", *config.name.stands_for}
            rest = (value for name, value in config.settings.items() if name not in told)
            if taken.setdefault((config.name.text, *rest), config) is not config:
                raise InputError(f"--name gives two rows the one name {config.name.text!r}")
