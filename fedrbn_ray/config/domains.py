"""Choosing domains: a count, a word or names, and the column that records the choice."""

import csv
import io
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from typing import Annotated, Any

from pydantic import BeforeValidator

Selection = int | str | tuple[str, ...]  # The first N; `all`, `each` or `up-to-N`; or exact names.


def quoted(names: Iterable[str]) -> str:
    csv.writer(text := io.StringIO(), quoting=csv.QUOTE_ALL).writerow(names)
    return text.getvalue().removesuffix("\r\n")


def _fields(text: str, **dialect: Any) -> list[str]:
    with suppress(csv.Error):  # A name may hold a line break.
        return next(csv.reader([text], **dialect))
    return text.split(",")


def parse_selection(value: Any) -> Selection:
    """Reads a choice of domains without the data. What a manifest holds comes back unchanged."""
    text = str(value).strip()
    if isinstance(value, str) and not text.isdecimal():
        if re.fullmatch(r"all|each|up-to-[1-9][0-9]*", text.lower()):
            return text.lower()
        fields = _fields(text, skipinitialspace=True)
        value = [*filter(None, fields if '"' in text else map(str.strip, fields))]
    if isinstance(value, list | tuple):
        if not value:
            raise ValueError("must name at least one domain; for no AT users, set at_ratio to 0")
        return tuple(sorted(set(map(str, value))))
    if count := re.fullmatch(r"0*([1-9][0-9]*)(\.0*)?", text):
        return int(count[1])
    raise ValueError(
        "must be all, each, up-to-N, a count of 1 or more, or names; a name that looks like "
        f"something else goes in double quotes, as in '{quoted([text])}'"
    )


def _none_or_selection(value: Any) -> Selection:
    if value in ([], ()) or (isinstance(value, str) and value.strip().lower() == "none"):
        return "none"
    if value is None or not str(value).strip(", "):
        raise ValueError("must be none, each, or the names of domains")
    return parse_selection(value)


Domains = Annotated[Selection, BeforeValidator(parse_selection)]
DomainsOrNone = Annotated[Selection, BeforeValidator(_none_or_selection)]


def composed(name: str) -> str:
    """macOS decomposes the accents in file names, and a keyboard does not."""
    return unicodedata.normalize("NFC", name)


def selected(selection: Selection, domains: Sequence[str]) -> list[str] | None:
    """Returns the chosen domains in the data's order, or None if the data lacks any."""
    if isinstance(selection, str):
        first = int(selection.removeprefix("up-to-")) if selection.startswith("up-to-") else None
        return list(domains[:first])
    if isinstance(selection, int):
        return list(domains[:selection]) if selection <= len(domains) else None
    known = {composed(name): name for name in domains} | {name: name for name in domains}
    names = {known.get(name, known.get(composed(name))) for name in selection}
    return None if None in names else [name for name in domains if name in names]


def to_column(names: Collection[str], domains: Sequence[str]) -> str:
    """Returns `all`, or the names joined by commas, in quotes only if they would be misread."""
    if len(names) == len(domains):
        return "all"
    plain = ",".join(names)
    return plain if plain and from_column(plain, domains) == list(names) else quoted(names)


def to_unseen_column(names: Collection[str], domains: Sequence[str]) -> str:
    if list(names) == ["none"]:
        return quoted(names)
    return to_column(names, domains) if names else "none"


def from_unseen_column(text: str, domains: Sequence[str]) -> list[str]:
    return [] if text == "none" else from_column(text, domains)


def from_column(text: str, domains: Sequence[str]) -> list[str]:
    if text == "all":
        return list(domains)
    readings = _fields(text), [text]
    return next((names for names in readings if set(names) <= set(domains)), text.split(","))
