"""From settings to a method: its class, its own settings, and those of ours that it reads."""

import pkgutil
import typing
from collections.abc import Sequence
from difflib import get_close_matches
from functools import cache
from typing import Any, ClassVar, NamedTuple, cast

from pydantic import FiniteFloat, TypeAdapter, ValidationError

from fedrbn_ray.config.catalogue import METHODS, PAPER_METHODS
from fedrbn_ray.config.schema import OWN, Settings
from fedrbn_ray.config.values import parse_real, validation_problem
from fedrbn_ray.methods.base import Method
from fedrbn_ray.methods.fedrbn import Propagation
from fedrbn_ray.utils import plugins
from fedrbn_ray.utils.errors import InputError, unknown
from fedrbn_ray.utils.tracebacks import user_code

# A method sees these only if it says that it reads them. Sweeps merge the trials that differ in
# nothing that is read, and `--resume` adds rounds, so an undeclared read would give wrong results.
_DECLARED = frozenset({"rounds", *Settings.names("method")} - {"method"})
_NAMES = Settings.names()
_HOOKS = [name for name in vars(Method) | vars(Propagation) if not name.startswith("_")]
_FINITE = TypeAdapter(FiniteFloat)


class _Own(NamedTuple):
    attribute: str
    adapter: TypeAdapter[Any]
    default: Any


class _UndeclaredError(InputError, AttributeError): ...


class Declared(Settings):
    """The run's settings, without those that the method would have to declare."""

    def __getattr__(self, name: str) -> Any:
        if (setting := name.removesuffix("_")) in _DECLARED:
            raise _UndeclaredError(f"to read {setting}, a method must have reads = ({setting!r},)")
        return super().__getattr__(name)  # type: ignore[misc]

    @classmethod
    def of(cls, settings: Settings, reads: Sequence[str]) -> Settings:
        declared = settings.model_copy()
        object.__setattr__(declared, "__class__", cls)
        for name in _DECLARED.difference(reads):
            del vars(declared)[name + "_" * (name == "lambda")]
        return declared


def method_class(name: str) -> type[Method]:
    found = pkgutil.resolve_name(METHODS[name]) if name in METHODS else plugins.load(name)
    if not (isinstance(found, type) and issubclass(found, Method)):
        raise InputError(f"the method {name} is no subclass of fedrbn_ray.api.Method")
    return found


def overrides(method: Method, hook: str) -> bool:
    return getattr(getattr(method, hook), "__func__", None) is not getattr(Method, hook)


def check_spelling(name: str) -> None:
    """A misspelt hook overrides nothing, and its parent's results would pass for the method's."""
    built_in = {base for each in METHODS for base in method_class(each).__mro__}
    own = {
        n: v
        for base in method_class(name).__mro__
        if base not in built_in
        for n, v in vars(base).items()
    }
    unused = [hook for hook in _HOOKS if hook not in own]
    for each in (each for each in own if each[0] != "_" and each not in _HOOKS):
        lone = callable(own[each]) and not any(callable(own.get(hook)) for hook in _HOOKS)
        if lone or get_close_matches(each.lower(), unused, cutoff=0.9):
            raise InputError(f"{unknown('hook', each, _HOOKS)}. To keep {each}, call it _{each}")


@cache
def _own_settings(kind: type) -> dict[str, _Own]:
    return {
        OWN + name.lower().removesuffix("_"): _Own(name, TypeAdapter(hint), getattr(kind, name))
        for base in reversed(kind.__mro__)
        for name, hint in plugins.annotations(base).items()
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
    """Returns each point with all of its method's own settings, checked, and with no other's. A
    setting may also belong to an `undrawn` method, which a search has yet to reach."""
    by_method = {}
    for name in dict.fromkeys([*(settings.method for settings in points), *undrawn]):
        with user_code(f"cannot read the settings of {name}"):
            by_method[name] = _own_settings(cast(type, method_class(name)))
    known = list(dict.fromkeys(key for own in by_method.values() for key in own))
    completed = []
    for settings in points:
        for key in sorted(settings.own.keys() - set(known)):
            methods = " or ".join(by_method)
            if known:
                raise InputError(f"for {methods}: {unknown('setting', key, known)}")
            raise InputError(
                f"{key} is given, but {methods} has no settings of its own "
                "(they need an annotation, and a number, a bool or text, as in `beta: float = 6`)"
            )
        its = by_method[settings.method].items()
        own = {key: _checked(key, each, settings.own.get(key, each.default)) for key, each in its}
        ours = {name: getattr(settings, name) for name in Settings.model_fields}
        completed.append(Settings.model_construct(**ours, **own))
    return completed


def make_method(settings: Settings) -> Method:
    kind = method_class(settings.method)
    method = kind.__new__(kind)
    own = _own_settings(cast(type, kind)).items()
    values = {each.attribute: settings.own.get(key, each.default) for key, each in own}
    vars(method).update(values)
    method.settings = Declared.of(settings, kind.reads)
    for hook in _HOOKS:
        ours = getattr(Propagation, hook)
        if callable(ours) and not callable(getattr(kind, hook, ours)):
            raise InputError(f"{settings.method}: its setting {hook} hides that hook; rename it")
    kind.__init__(method)
    for name in (name for name, value in values.items() if getattr(method, name) != value):
        problem = f"its __init__ overwrites the setting {name}, as @dataclass's does"
        raise InputError(f"{settings.method}: {problem}")
    for name in set(kind.reads) - set(_NAMES):
        raise InputError(f"{settings.method}: reads has an {unknown('setting', name, _NAMES)}")
    if method.propagates and not (method.local_bn and method.dual_bn):
        raise InputError(f"{settings.method} propagates, which needs local_bn and dual_bn")
    if "bn_similarity" in vars(kind) and not (method.propagates or settings.own):
        raise InputError(f"{settings.method}: only a subclass of FedRBN calls bn_similarity")
    if method.propagates and not isinstance(method, Propagation):
        method.__class__ = type(kind.__name__, (kind, Propagation), {})
    return method


def show_mixing_settings(method: Method, settings: Settings) -> None:
    """Lets `propagate` read the settings of FedRBN's. No other hook may, since sweeps merge the
    trials in which it ignores them."""
    if method.propagates:
        reads = [*method.reads, "propagation", "weights", "temperature"]
        method.settings = Declared.of(settings, reads)


def mixes_as_fedrbn(method: Method) -> bool:
    return type(method).propagate is Propagation.propagate


def unread_settings(method: Method, settings: Settings) -> set[str]:
    """Returns the settings that the method does not read, whoever its users are."""
    read = {"method", *method.reads}
    if method.dual_bn:
        read.add("test_bn")
    if method.propagates:
        read |= {"propagation", "weights", "temperature"}
    if mixes_as_fedrbn(method) and settings.propagation == "robust":
        read -= {"weights", "temperature"} - set(method.reads)
    elif mixes_as_fedrbn(method) and settings.weights != "cosine":
        read -= {"temperature"} - set(method.reads)
    return set(Settings.names("method")) - read


def ignored_settings(method: Method, settings: Settings, at_users: int, st_users: int) -> set[str]:
    """Returns the settings that cannot change the result with these users."""
    ignored = unread_settings(method, settings)
    if (at_users < 2 or not st_users) and mixes_as_fedrbn(method):  # One source gets all weight.
        ignored |= {"weights", "temperature"} - set(method.reads)
    if settings.method in PAPER_METHODS:
        ignored |= method._ignored(at_users, st_users)
    return ignored
