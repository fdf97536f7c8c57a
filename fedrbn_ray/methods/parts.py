"""Refusing a part, such as a loss or a budget, that the method would not use."""

from fedrbn_ray.config.catalogue import WITH_OWN_LOSS
from fedrbn_ray.config.schema import Settings
from fedrbn_ray.methods.base import Method
from fedrbn_ray.methods.registry import overrides
from fedrbn_ray.utils.errors import InputError
from fedrbn_ray.utils.plugins import is_reference, plugin


def check_parts(method: Method, settings: Settings) -> None:
    name = settings.method

    def replaces(hook: str, *uses: str) -> bool:
        """Whether the user's own hook neither calls ours nor reads what that would."""
        own = is_reference(name) and overrides(method, hook)
        return own and not plugin(name).names & {hook, *uses}

    if settings.at_loss != "mixed" and (name in WITH_OWN_LOSS or replaces("at_loss")):
        raise InputError(
            f"{name} has a loss of its own, so at_loss {settings.at_loss} would have no effect; "
            "set at_loss to mixed, or choose another method"
        )
    if settings.aggregation != "images" and replaces("aggregation_weights", "aggregation"):
        raise InputError(
            f"{name} weighs users itself, so aggregation {settings.aggregation} would have no "
            "effect; set aggregation to images, or build on super().aggregation_weights"
        )
    without_pgd = name == "fedrob" or replaces("attack", "attack_steps")
    if settings.attack_budgets != "none" and without_pgd:
        raise InputError(
            f"{name} does not train by our PGD, so attack_budgets would have no effect"
        )
    if settings.attack_start == "none" and (
        name in ("trades", "calfat") or settings.at_loss == "trades"
    ):
        raise InputError(
            f"the attack of {name if name in WITH_OWN_LOSS else 'at_loss trades'} raises a KL "
            "divergence, whose gradient is 0 at the clean image; leave attack_start random"
        )
