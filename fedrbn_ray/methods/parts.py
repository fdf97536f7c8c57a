"""Refusing a part, such as a loss or a budget, that the method would not use."""

from fedrbn_ray.config.catalogue import METHODS
from fedrbn_ray.config.schema import Settings
from fedrbn_ray.methods.base import Method
from fedrbn_ray.methods.calfat import CalFAT
from fedrbn_ray.methods.registry import method_class, overrides
from fedrbn_ray.methods.trades import TRADES
from fedrbn_ray.utils.errors import InputError
from fedrbn_ray.utils.plugins import is_reference, plugin


def check_parts(method: Method, settings: Settings) -> None:
    name = settings.method

    def replaces(hook: str, *uses: str) -> bool:
        """Whether the hook neither calls the default nor reads what that would."""
        return overrides(method, hook) and not _used(method, hook) & {hook, *uses}

    if settings.at_loss != "mixed" and replaces("at_loss"):
        raise InputError(
            f"{name} has a loss of its own, so at_loss {settings.at_loss} would have no effect; "
            "set at_loss to mixed, or choose another method"
        )
    weighs = replaces("aggregation_weights", "aggregation")
    if settings.aggregation != "images" and (weighs or replaces("aggregate", "mean", "weights")):
        raise InputError(
            f"{name} weighs users itself, so aggregation {settings.aggregation} would have no "
            "effect; set aggregation to images, or build on super().aggregation_weights"
        )
    no_pgd = replaces("attack", "attack_steps") or replaces("at_loss", "attack", "attack_steps")
    if settings.attack_budgets != "none" and no_pgd:
        raise InputError(
            f"{name} does not train by our PGD, so attack_budgets would have no effect"
        )
    own_kl = type(method).attack_objective in (TRADES.attack_objective, CalFAT.attack_objective)
    if settings.attack_start == "none" and (own_kl or settings.at_loss == "trades"):
        raise InputError(
            f"the attack of {name if own_kl else 'at_loss trades'} raises a KL divergence, whose "
            "gradient is 0 at the clean image; leave attack_start random"
        )


def _used(method: Method, hook: str) -> set[str]:
    """The names in the hook's code. The user's may go through helpers, so all of theirs count."""
    kind = next(kind for kind in type(method).__mro__ if hook in vars(kind))
    if is_reference(name := method.settings.method) and kind not in map(method_class, METHODS):
        return plugin(name).names
    return set(vars(kind)[hook].__code__.co_names)
