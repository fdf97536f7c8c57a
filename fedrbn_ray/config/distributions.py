"""The random axes of a space, written as `lambda: {uniform: [0, 1]}`."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fedrbn_ray.config.values import parse_real
from fedrbn_ray.utils.errors import InputError, unknown

if TYPE_CHECKING:
    from numpy.random import Generator

_KINDS = ("uniform", "log_uniform", "integer", "choice")


@dataclass(frozen=True)
class Distribution:
    kind: str
    values: tuple[Any, ...]  # The two ends, which are included, or the choices.

    def draw(self, rng: "Generator") -> Any:
        if self.kind == "choice":
            return self.values[rng.integers(len(self.values))]
        low, high = self.values
        if self.kind == "integer":
            return int(rng.integers(low, high, endpoint=True))
        if self.kind == "uniform":
            return self.rounded(rng.uniform(low, high))
        return self.rounded(math.exp(rng.uniform(math.log(low), math.log(high))))

    def rounded(self, value: float) -> float:
        """Rounds to about a thousandth of the range, so that a table shows the value that ran."""
        low, high = self.values
        span = value * min(1, math.log(high / low)) if self.kind == "log_uniform" else high - low
        return float(min(max(round(value, 3 - math.ceil(math.log10(span))), low), high))


def parse_distribution(written: dict[str, Any], where: str) -> Distribution:
    if len(written) != 1:
        raise InputError(f"{where} must name one distribution, as in {{uniform: [0, 1]}}")
    ((kind, values),) = written.items()
    kind = {"loguniform": "log_uniform"}.get(kind, kind)
    if kind not in _KINDS:
        raise InputError(f"{where}: {unknown('distribution', kind, _KINDS)}")
    values = values if isinstance(values, list) else []
    if kind == "choice":
        if not values or any(isinstance(value, list | dict) for value in values):
            raise InputError(f"{where}: choice needs a list of single values")
        return Distribution(kind, tuple(values))
    try:
        low, high = (float(parse_real(end)) for end in values)
    except (ValueError, TypeError, OverflowError):
        raise InputError(f"{where}: {kind} needs two numbers, as in [0.1, 1]") from None
    if not (low < high and math.isfinite(high - low)):
        raise InputError(f"{where}: {kind} needs a finite lower end, and then a higher one")
    if kind == "log_uniform" and low <= 0:
        raise InputError(f"{where}: log_uniform needs ends above 0")
    if kind != "integer":
        return Distribution(kind, (low, high))
    if not all(end.is_integer() and abs(end) < 2**53 for end in (low, high)):
        raise InputError(f"{where}: integer needs whole numbers")
    return Distribution(kind, (int(low), int(high)))
