"""What a typed choice of domains can mean on this data, where one may be called `02` or `a,b`."""

import json
import re
import shlex
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice, product
from typing import Any

from fedrbn_ray.config.domains import Selection, composed, parse_selection, quoted, selected
from fedrbn_ray.utils.errors import InputError, unknown
from fedrbn_ray.utils.text import listed

_Names = tuple[str, ...]
_MOST_READINGS = 4  # They can double with every name, and two are enough to refuse.
_MOST_LISTED = 40


class Readings:
    def __init__(self, domains: Sequence[str], setting: str = "at_domains") -> None:
        self._domains, self._setting = domains, setting
        self._by_spelling: dict[str, list[str]] = defaultdict(list)
        for name in domains:
            for spelling in (name, quoted([name])):
                self._by_spelling[composed(spelling)].append(name)
        self._most_commas = max(name.count(",") for name in domains)
        self._padded = any(re.fullmatch(r"0\d+", name) for name in domains)

    def only(self, typed: Any) -> Selection:
        """Returns what a typed value means on this data, and refuses it if that is ambiguous."""
        first, *others = self.of(typed) or [parse_selection(typed)]
        if others:
            ways = (f"{self._spelling(each)} for {meaning(each)}" for each in (first, *others))
            raise InputError(
                f"{self._setting} is {typed!r}, which can be read in more than one way on this "
                f"data; write {', or '.join(ways)}"
            )
        self.chosen(first)
        text = str(typed).strip()
        # Where names are padded with zeros, `04` is a name even if there is no such domain.
        if (
            isinstance(first, int)
            and text.startswith("0")
            and self._padded
            and not self._spelt(text)
        ):
            raise InputError(
                f"{self._setting} is {typed!r}, which looks like a name, but is no domain's; "
                f"write {self._spelling(first)} for {meaning(first)}, or choose from "
                f"{self._choices()}"
            )
        return first

    def of(self, typed: Any) -> list[Selection]:
        """Returns each different meaning of a value, starting with the one that needs no data."""
        parsed = parse_selection(typed)
        named: list[_Names]
        if isinstance(typed, list | tuple):
            named = self._listed(typed)
        elif isinstance(typed, float):
            named = self._listed([typed])
        else:
            named = self._joined(str(typed))
            if isinstance(parsed, int):
                named = named or self._joined(str(parsed))
        distinct: dict[object, Selection] = {}
        for reading in (parsed, *named):
            if names := selected(reading, self._domains):
                distinct.setdefault("each" if reading == "each" else tuple(names), reading)
        return list(distinct.values())

    def chosen(self, selection: Selection) -> list[str]:
        if names := selected(selection, self._domains):
            return names
        choices = self._choices()
        if isinstance(selection, tuple):
            name = next(name for name in selection if not selected((name,), self._domains))
            problem = unknown("domain", name, self._domains, f"choose from {choices}")
            raise InputError(f"{self._setting}: {problem}")
        raise InputError(
            f"{self._setting} is {selection}, but the data has {len(self._domains)} domains; give "
            f"a lower count, up-to-{selection} for as many as there are, or names from {choices}"
        )

    def _choices(self) -> str:
        spellings = [self._spelling((name,)) for name in self._domains[:_MOST_LISTED]]
        return listed([*spellings, *self._domains[_MOST_LISTED:]], _MOST_LISTED)

    def _listed(self, items: Sequence[Any]) -> list[_Names]:
        options = []
        for item in items:
            if isinstance(item, float):  # Python and JSON have made 1.1 of `1.10`.
                options.append([name for name in self._domains if _number(name) == item])
            elif selected((str(item),), self._domains):
                options.append([str(item)])
            elif name := str(item).strip():
                options.append([name])
        return [tuple(sorted(set(names))) for names in islice(product(*options), _MOST_READINGS)]

    def _joined(self, text: str) -> list[_Names]:
        """Each comma either parts two names or belongs to one."""
        pieces = text.split(",")
        before: list[set[_Names]] = [{()}]  # The readings of all that is before each piece.
        for end in range(1, len(pieces) + 1):
            found = set() if pieces[end - 1].strip() else set(before[-1])
            for start in range(max(0, end - 1 - self._most_commas), end):
                for name in self._spelt(",".join(pieces[start:end])):
                    found |= {tuple(sorted({*names, name})) for names in before[start]}
            before.append(set(sorted(found)[:_MOST_READINGS]))
        return sorted(before[-1])

    def _spelt(self, text: str) -> set[str]:
        spellings = composed(text), composed(text.strip())
        return {name for spelling in spellings for name in self._by_spelling.get(spelling, ())}

    def _spelling(self, reading: Selection) -> str:
        """Returns an unambiguous way to type this, which a shell, YAML and Python all take."""
        if isinstance(reading, tuple):
            plain = ",".join(reading)
            tries = [quoted(reading), f"{plain},"]
            tries = [plain, *tries] if re.fullmatch(r"(?!\d+$)\w[\w.-]*", plain) else tries
        else:
            word = f"up-to-{reading}" if isinstance(reading, int) else reading
            tries = [str(reading), word, word.upper(), word.title()]
        wanted = [selected(reading, self._domains)]
        for text in tries:
            with suppress(ValueError):
                if [selected(each, self._domains) for each in self.of(text)] == wanted:
                    return f"'{text}'" if re.fullmatch(r"[^']*[\",]", text) else shlex.quote(text)
        return f"the list {json.dumps(wanted[0], ensure_ascii=False)} in a config file"


def _number(name: str) -> float | None:
    with suppress(ValueError):
        return float(name)
    return None


def meaning(reading: Selection) -> str:
    if isinstance(reading, tuple):
        return f"the domain{'s' if len(reading) > 1 else ''} {' and '.join(map(repr, reading))}"
    words = {"all": "every domain", "each": "a trial with each domain"}
    return words.get(str(reading), f"the first {str(reading).removeprefix('up-to-')} domain(s)")
