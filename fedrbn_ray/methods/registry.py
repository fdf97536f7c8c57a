"""From settings to a method: its class, its own settings, and those of ours that it reads."""

import importlib
import inspect
import typing
from collections import ChainMap
from collections.abc import Sequence
from difflib import get_close_matches
from functools import cache
from typing import Any, ClassVar, NamedTuple, TypeGuard, cast

from pydantic import FiniteFloat, TypeAdapter, ValidationError
from torch import Tensor
from torch.utils._pytree import tree_leaves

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
# Only a setting that is spelt like one of these is suspect. Later hooks must refuse no old setting.
_SWITCHES_AND_LOSSES = (
    *("local_bn", "dual_bn", "propagates", "reads", "stays_local", "aggregation_weights"),
    *("at_loss", "st_loss", "attack", "attack_objective"),
)
_FINITE = TypeAdapter(FiniteFloat)


class _Own(NamedTuple):
    attribute: str
    adapter: TypeAdapter[Any]
    default: Any


class _UndeclaredError(InputError, AttributeError): ...


class _Readable:
    def __init__(self, settings: Settings, reads: Sequence[str]) -> None:
        self._settings, self._hidden = settings, _DECLARED - set(reads)

    def __getattr__(self, name: str) -> Any:
        if (setting := name.removesuffix("_")) in self._hidden:
            raise _UndeclaredError(f"to read {setting}, a method must have reads = ({setting!r},)")
        return getattr(self._settings, name)


def method_class(name: str) -> type[Method]:
    if name in METHODS:  # The last that its file defines.
        module = importlib.import_module(f"fedrbn_ray.methods.{name.replace('-', '_')}")
        return [*filter(_is_method, vars(module).values())][-1]
    if not _is_method(found := plugins.load(name)):
        raise InputError(f"the method {name} is no subclass of fedrbn_ray.api.Method")
    return found


def _is_method(thing: object) -> TypeGuard[type[Method]]:
    return isinstance(thing, type) and issubclass(thing, Method)


def overrides(method: Method, hook: str) -> bool:
    """A class from before a hook existed may use its name for a setting or a helper of its own."""
    its, name = getattr(method, hook), method.settings.method
    if not callable(its) or getattr(its, "__func__", None) is getattr(Method, hook):
        return False
    arguments = [None] * (len(inspect.signature(getattr(Method, hook)).parameters) - 1)
    try:
        inspect.signature(its).bind(*arguments)
    except TypeError:
        return hook not in plugins.plugin(name).names
    return True


def held_tensors(method: Method) -> dict[tuple[str, int], Tensor]:
    """Those in the attributes of the instance or its classes, by attribute and identity."""
    attributes = ChainMap(vars(method), *(dict(vars(kind)) for kind in type(method).__mro__))
    leaves = ((name, leaf) for name, value in attributes.items() for leaf in tree_leaves(value))
    return {(name, id(leaf)): leaf for name, leaf in leaves if isinstance(leaf, Tensor)}


def check_spelling(name: str) -> None:
    """A misspelt hook overrides nothing, and its parent's results would pass for the method's."""
    kind = method_class(name)
    used = {*_HOOKS, *plugins.plugin(name).names}
    settings = {each for base in kind.__mro__ for each in inspect.get_annotations(base)}
    # A base class may well hold helpers for other subclasses, so only near misses count there.
    inherited = [each for each in dir(kind) if get_close_matches(each, _HOOKS, cutoff=0.92)]
    for each in (each for each in [*vars(kind), *inherited] if each[0] != "_" and each not in used):
        problem = unknown("hook", each, _HOOKS)
        if each not in settings or get_close_matches(each.lower(), _SWITCHES_AND_LOSSES):
            raise InputError(f"{problem}. Nothing uses {each}; to keep it, call it _{each}")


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
    """Each point with all of its method's own settings, checked, and with no other method's.
    A setting may also be one of the `undrawn` methods', which a search has yet to reach."""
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
    method.settings = cast(Settings, _Readable(settings, kind.reads))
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
    """To `propagate` alone, since sweeps merge the trials in which FedRBN's ignores them."""
    if method.propagates:
        reads = [*method.reads, "weights", "temperature"]
        method.settings = cast(Settings, _Readable(settings, reads))


def mixes_as_fedrbn(method: Method) -> bool:
    return type(method).propagate is Propagation.propagate or not overrides(method, "propagate")


def unread_settings(method: Method, settings: Settings) -> set[str]:
    """The settings that the method does not read, whoever its users are."""
    read = {"method", *method.reads}
    if method.dual_bn:
        read.add("test_bn")
    if method.propagates:
        mixes = settings.weights == "cosine" or not mixes_as_fedrbn(method)
        read |= {"weights", "temperature"} if mixes else {"weights"}
    return set(Settings.names("method")) - read


def ignored_settings(method: Method, settings: Settings, at_users: int, st_users: int) -> set[str]:
    """The settings that cannot change the result with these users."""
    ignored = unread_settings(method, settings)
    if (at_users < 2 or not st_users) and mixes_as_fedrbn(method):  # One source gets all weight.
        ignored |= {"weights", "temperature"} - set(method.reads)
    if settings.method in PAPER_METHODS:
        ignored |= method._ignored(at_users, st_users)
    return ignored
