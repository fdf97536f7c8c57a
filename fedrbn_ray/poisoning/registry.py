"""From settings to a poisoning attack."""

import pkgutil

from fedrbn_ray.config.catalogue import POISONINGS
from fedrbn_ray.config.schema import Settings
from fedrbn_ray.poisoning.base import Poisoning
from fedrbn_ray.utils import plugins
from fedrbn_ray.utils.errors import InputError
from fedrbn_ray.utils.text import listed

_HOOKS = ("batch", "updates", "statistics")


def poisoning_class(name: str) -> type[Poisoning]:
    found = pkgutil.resolve_name(POISONINGS[name]) if name in POISONINGS else plugins.load(name)
    if not (isinstance(found, type) and issubclass(found, Poisoning)):
        raise InputError(f"the poisoning {name} is no subclass of fedrbn_ray.api.Poisoning")
    return found


def make_poisoning(settings: Settings, num_classes: int) -> Poisoning:
    kind = poisoning_class(settings.poisoning)
    attack = kind.__new__(kind)
    attack.settings, attack.num_classes = settings, num_classes
    kind.__init__(attack)
    if not isinstance(settings.poisoning_scale, str):
        attack.scale = settings.poisoning_scale
    # With a misspelt hook, an unattacked result would pass for the attack's.
    if settings.poisoning != "none" and not any(map(attack._overrides, _HOOKS)):
        raise InputError(
            f"the poisoning {settings.poisoning} has none of the hooks {listed(_HOOKS)}"
        )
    if attack._overrides("trigger") and settings.backdoor_target >= num_classes:
        last = num_classes - 1
        raise InputError(
            f"backdoor_target is {settings.backdoor_target}, but the last class is {last}"
        )
    return attack
