"""From settings to a method: its class, its own settings, and those of ours that it reads."""

import pkgutil
import typing
from collections.abc import Sequence
from functools import cache
from typing import Any, ClassVar, NamedTuple, cast

from pydantic import FiniteFloat, TypeAdapter, ValidationError

from fedrbn_ray import _plugins
from fedrbn_ray._errors import InputError, unknown
from fedrbn_ray._methods.base import Method
from fedrbn_ray._settings.catalogue import METHODS, PAPER_METHODS
from fedrbn_ray._settings.schema import OWN, Settings
from fedrbn_ray._settings.values import parse_real, validation_problem

# A method sees these only if it says that it reads them. Sweeps merge the trials that differ in
# nothing that is read, and `--resume` adds rounds, so an undeclared read would give wrong results.
_DECLARED = frozenset({"rounds", *Settings.names("method")} - {"method"})
_NAMES = Settings.names()
_FINITE = TypeAdapter(FiniteFloat)


class _Own(NamedTuple):
    attribute: str
    adapter: TypeAdapter[Any]
    default: Any


class _Readable:
    def __init__(self, settings: Settings, reads: Sequence[str]) -> None:
        self._settings, self._hidden = settings, _DECLARED - set(reads)

    def __getattr__(self, name: str) -> Any:
        if (setting := name.removesuffix("_")) in self._hidden:
            raise AttributeError(f"to read {setting}, a method must have reads = ({setting!r},)")
        return getattr(self._settings, name)


def method_class(name: str) -> type[Method]:
    found = pkgutil.resolve_name(METHODS[name]) if name in METHODS else _plugins.load(name)
    if not (isinstance(found, type) and issubclass(found, Method)):
        raise InputError(f"the method {name} is no subclass of fedrbn_ray.api.Method")
    return found


@cache
def _own_settings(method: str) -> dict[str, _Own]:
    kind = method_class(method)
    return {
        OWN + name.lower().removesuffix("_"): _Own(name, TypeAdapter(hint), getattr(kind, name))
        for base in reversed(kind.__mro__)
        for name, hint in _plugins.annotations(base).items()
        if not name.startswith("_")
        and ClassVar not in (hint, typing.get_origin(hint))
        and isinstance(getattr(kind, name, None), int | float | str)
    }


def _checked(key: str, own: _Own, given: Any) -> Any:
    try:
        value = given
        if own.adapter.core_schema["type"] == "float":
            value = parse_real(given)
            _FINITE.validate_python(value)
        return own.adapter.validate_python(value)
    except ValueError as error:
        problem = validation_problem(error) if isinstance(error, ValidationError) else error
        raise InputError(f"{key} is {given!r}, but {problem}") from None


def with_own_settings(points: Sequence[Settings], undrawn: Sequence[str] = ()) -> list[Settings]:
    """Each point with all of its method's own settings, checked, and with no other method's.
    A setting may also be one of the `undrawn` methods', which a search has yet to reach."""
    by_method = {}
    for name in dict.fromkeys([*(settings.method for settings in points), *undrawn]):
        with _plugins.blaming(f"cannot read the settings of {name}"):
            by_method[name] = _own_settings(name)
    known = list(dict.fromkeys(key for own in by_method.values() for key in own))
    completed = []
    for settings in points:
        for key in sorted(settings.own.keys() - set(known)):
            methods = " or ".join(by_method)
            raise InputError(
                f"for {methods}: {unknown('setting', key, known)}"
                if known
                else f"{key} is given, but {methods} has no settings of its own "
                "(they need an annotation, as in `beta: float = 6`)"
            )
        own = {
            key: _checked(key, each, settings.own.get(key, each.default))
            for key, each in by_method[settings.method].items()
        }
        ours = {name: getattr(settings, name) for name in Settings.model_fields}
        completed.append(Settings.model_construct(**ours, **own))
    return completed


def make_method(settings: Settings) -> Method:
    kind = method_class(settings.method)
    method = kind.__new__(kind)
    own = _own_settings(settings.method).items()
    values = {each.attribute: settings.own.get(key, each.default) for key, each in own}
    vars(method).update(values)
    method.settings = cast(Settings, _Readable(settings, kind.reads))
    kind.__init__(method)
    for name in (name for name, value in values.items() if getattr(method, name) != value):
        raise InputError(
            f"{settings.method}: its __init__ overwrites the setting {name}, as @dataclass's does"
        )
    for name in set(kind.reads) - set(_NAMES):
        raise InputError(f"{settings.method}: reads has an {unknown('setting', name, _NAMES)}")
    if method.propagates and not (method.local_bn and method.dual_bn):
        raise InputError(f"{settings.method} propagates, which needs local_bn and dual_bn")
    return method


def unread_settings(method: Method, settings: Settings) -> set[str]:
    """The settings that the method does not read, whoever its users are."""
    read = {"method", *method.reads}
    if method.dual_bn:
        read.add("test_bn")
    if method.propagates:
        read |= {"weights", "temperature"} if settings.weights == "cosine" else {"weights"}
    return set(Settings.names("method")) - read


def idle_settings(method: Method, settings: Settings, at_users: int, st_users: int) -> set[str]:
    """The settings that cannot change the result with these users."""
    idle = unread_settings(method, settings)
    if at_users < 2 or not st_users:  # A single source gets all of the weight.
        idle |= {"weights", "temperature"} - set(method.reads)
    return idle | (method._idle(at_users, st_users) if settings.method in PAPER_METHODS else set())
