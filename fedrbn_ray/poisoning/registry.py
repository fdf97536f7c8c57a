"""From settings to a poisoning attack."""

import pkgutil
from difflib import get_close_matches

from fedrbn_ray.config.catalogue import POISONINGS
from fedrbn_ray.config.schema import Settings
from fedrbn_ray.methods.registry import Declared
from fedrbn_ray.poisoning.base import Poisoning
from fedrbn_ray.utils import plugins
from fedrbn_ray.utils.errors import InputError, unknown
from fedrbn_ray.utils.process_state import generators_restored, seed_globals
from fedrbn_ray.utils.text import listed

_HOOKS = ("batch", "updates", "statistics", "trigger")


def poisoning_class(name: str) -> type[Poisoning]:
    found = pkgutil.resolve_name(POISONINGS[name]) if name in POISONINGS else plugins.load(name)
    if not (isinstance(found, type) and issubclass(found, Poisoning)):
        raise InputError(f"the poisoning {name} is no subclass of fedrbn_ray.api.Poisoning")
    return found


def _check_spelling(kind: type[Poisoning], name: str) -> None:
    """With a misspelt hook, an unattacked result would pass for the attack's."""
    unused = [hook for hook in _HOOKS if getattr(kind, hook) is getattr(Poisoning, hook)]
    for each in set(dir(kind)) - set(_HOOKS):
        if (
            each[0] != "_"
            and callable(getattr(kind, each))
            and get_close_matches(each, unused, 1, 0.85)
        ):
            raise InputError(f"{unknown('hook', each, _HOOKS)}. To keep {each}, call it _{each}")
    if set(unused) >= set(_HOOKS) - {"trigger"}:
        raise InputError(f"the poisoning {name} has none of the hooks {listed(_HOOKS[:-1])}")


def make_poisoning(settings: Settings, num_classes: int) -> Poisoning:
    kind = poisoning_class(settings.poisoning)
    attack = kind.__new__(kind)
    attack.settings, attack.num_classes = Declared.of(settings, reads=()), num_classes
    if plugins.is_reference(settings.poisoning):
        _check_spelling(kind, settings.poisoning)
        with generators_restored():  # So that a random trigger is the same in every instance.
            seed_globals(settings.seed, "poisoning")
            kind.__init__(attack)
    if not isinstance(settings.poisoning_scale, str):
        attack.scale = settings.poisoning_scale
    if attack._overrides("trigger") and settings.backdoor_target >= num_classes:
        last = num_classes - 1
        raise InputError(
            f"backdoor_target is {settings.backdoor_target}, but the last class is {last}"
        )
    return attack
