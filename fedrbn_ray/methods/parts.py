"""Refusing a part, such as a loss or a budget, that a built-in hook would not use."""

from fedrbn_ray.config.catalogue import WITH_OWN_LOSS
from fedrbn_ray.config.schema import Settings
from fedrbn_ray.methods.base import Method
from fedrbn_ray.methods.registry import method_class
from fedrbn_ray.utils.errors import InputError


def check_parts(method: Method, settings: Settings) -> None:
    name = settings.method

    def takes(hook: str, *owners: str) -> bool:
        return any(getattr(type(method), hook) is getattr(method_class(o), hook) for o in owners)

    if settings.at_loss != "mixed" and takes("at_loss", *WITH_OWN_LOSS):
        raise InputError(
            f"{name} has a loss of its own, so at_loss {settings.at_loss} would have no effect; "
            "set at_loss to mixed, or choose another method"
        )
    if settings.attack_budgets != "none" and takes("at_loss", "fedrob"):
        raise InputError(
            f"{name} does not train by our PGD, so attack_budgets would have no effect"
        )
    own_kl = takes("attack_objective", "trades", "calfat")
    if settings.attack_start == "none" and (own_kl or settings.at_loss == "trades"):
        raise InputError(
            f"the attack of {name if own_kl else 'at_loss trades'} raises a KL divergence, whose "
            "gradient is 0 at the clean image; leave attack_start random"
        )
