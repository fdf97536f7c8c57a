"""The kinds of value that a setting takes, in the spellings that people use."""

import math
import re
from collections.abc import Collection
from fractions import Fraction
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, ConfigDict, TypeAdapter, ValidationError

from fedrbn_ray.utils.errors import unknown


def _not_boolean(value: Any) -> Any:
    # Pydantic would take True and False for 1 and 0.
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


def _not_vast(value: int) -> int:
    if value > 10**30:  # Costs and times are floats.
        raise ValueError("must be 1e30 at most")
    return value


def parse_real(value: Any) -> Any:
    if not isinstance(value, str):
        return _not_boolean(value)
    text = value.strip()
    try:
        if text.endswith("%"):
            return float(text[:-1]) / 100
        numerator, slash, denominator = text.partition("/")
        return float(numerator) / float(denominator) if slash else float(text)
    except (ValueError, ZeroDivisionError):
        raise ValueError("must be a number, such as 0.5, 1e-3, 8/255 or 20%") from None


def _count_or_all(value: Any) -> Any:
    if isinstance(value, str) and value.strip().lower() == "all":
        return "all"
    whole = re.fullmatch(r"0*([1-9][0-9]*)(\.0*)?", str(value).strip())
    if not whole:
        raise ValueError("must be 'all' or a whole number of 1 or more")
    return int(whole[1])


def word_or(word: str, kind: Any) -> BeforeValidator:
    """Accepts a number of this kind, or a word that makes it follow from other settings."""
    adapter = TypeAdapter(kind, config=ConfigDict(allow_inf_nan=False))

    def check(value: Any) -> Any:
        if isinstance(value, str) and value.strip().lower() == word:
            return word
        try:
            return adapter.validate_python(value)
        except ValidationError as error:
            raise ValueError(validation_problem(error)) from None

    return BeforeValidator(check)


def _counts(value: Any) -> str:
    items = value if isinstance(value, list | tuple) else str(value).split(",")
    texts = [str(item).strip().lower() for item in items]
    if texts != ["none"] and not (texts and all(re.fullmatch(r"[0-9]{1,9}", t) for t in texts)):
        raise ValueError("must be whole numbers with commas between, or none")
    return ",".join(text.lstrip("0") or "0" for text in texts)


def counts(text: str) -> list[int]:
    """Returns the numbers of a `Counts`."""
    return [] if text == "none" else [int(number) for number in text.split(",")]


def one_of(kind: str, choices: Collection[str], or_else: str | None = None) -> BeforeValidator:
    """Any other name that matches the pattern `or_else` passes as it is."""

    def check(value: Any) -> str:
        written = str(value).strip()
        if (name := written.lower().replace("_", "-")) in choices:
            return name
        if or_else and re.fullmatch(or_else, written):
            return written
        hint = ", or give module:name" if or_else else ""
        raise ValueError(unknown(kind, str(value), choices) + hint)

    return BeforeValidator(check)


def validation_problem(errors: ValidationError) -> str:
    """Returns the first problem in words such as `must be greater than 0`."""
    error = errors.errors()[0]
    if error["type"] == "string_too_short":
        return "must not be empty"
    return error["msg"].removeprefix("Value error, ").replace("Input should", "must")


Whole = Annotated[int, BeforeValidator(_not_boolean), AfterValidator(_not_vast)]
Real = Annotated[float, BeforeValidator(parse_real)]
CountOrAll = Annotated[int | str, BeforeValidator(_count_or_all)]
Counts = Annotated[str, BeforeValidator(_counts)]  # As text, to fit one cell of a table.


def limit(count: int | str, available: int) -> int:
    """Returns how many of `available` a `CountOrAll` admits."""
    return available if isinstance(count, str) else min(count, available)


def nearest(share: float, count: int) -> int:
    """Halves round up, on the decimal that was typed: 0.35 of 10 is 4."""
    return math.floor(Fraction(str(share)) * count + Fraction(1, 2))


def _several(value: Any) -> Any:
    if isinstance(value, str):
        return value.split(",")
    return value if isinstance(value, list | tuple) else [value]


SEVERAL = BeforeValidator(_several)
