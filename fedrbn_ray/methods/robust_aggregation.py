"""A robust rule applied to a whole model: its parameters, its BN statistics, and broken updates."""

from collections.abc import Sequence

import numpy as np
import torch

from fedrbn_ray.config.catalogue import COUNTING
from fedrbn_ray.config.schema import Settings
from fedrbn_ray.datasets.users import malicious_count
from fedrbn_ray.methods.aggregators import RULES, Changes, Rule, median
from fedrbn_ray.methods.views import ServerRound, Updates
from fedrbn_ray.models.arrays import Arrays, Tensors
from fedrbn_ray.utils.errors import DivergedError, InputError


def assumed_malicious(settings: Settings, at: Sequence[bool], in_a_round: int) -> int:
    """Returns f, given which users are AT. It refuses one that the rule cannot withstand."""
    if isinstance(f := settings.assumed_malicious, str):
        f = max(1, -(-malicious_count(settings, at) * in_a_round // len(at)))
    if (more := COUNTING.get(settings.aggregator)) and in_a_round < 2 * f + more:
        lower = (
            f"set assumed_malicious to {most}, or "
            if (most := (in_a_round - more) // 2) >= 0
            else ""
        )
        raise InputError(
            f"{settings.aggregator} needs {2 * f + more} users in a round to withstand {f} "
            f"malicious, and there are {in_a_round}; {lower}let more users train"
        )
    return f


def robust_aggregate(settings: Settings, server: ServerRound, updates: Updates) -> Tensors:
    before, models = server._shared, updates._models
    assert models is not None
    f = assumed_malicious(settings, [user.at for user in server.users], len(models))
    usable = [k for k, model in enumerate(models) if _is_usable(model, before)]
    weights = torch.tensor([updates.weights[k] for k in usable], dtype=torch.float64)
    if not weights.sum():
        if settings.poisons(server.round):  # The round may have drawn only malicious users.
            return server.shared
        raise DivergedError("no user's update is finite")

    def apply(rule: Rule, names: Sequence[str], users: list[int]) -> Tensors:
        changes = Changes([models[k] for k in users], {name: before[name] for name in names})
        shares = weights[[usable.index(k) for k in users]] / weights.sum()
        # Those who were left out count among the f.
        return rule(changes, shares, max(0, f - len(models) + len(usable)), settings)

    # An ST user returns BN_a as it came, so their majority would hold it still.
    adv = [name for name in before if name.endswith((".adv_mean", ".adv_var"))]
    at_users = [k for k in usable if updates.users[k].at] or usable
    # Statistics dwarf the parameters' changes, and would decide every distance.
    rest = sorted(before.keys() - {*server.parameter_names, *adv})
    others = [n for n in rest if any((models[k][n] != before[n]).any() for k in usable)]
    return (
        server.shared
        | apply(RULES[settings.aggregator], server.parameter_names, usable)
        | apply(median, adv, at_users)
        | apply(median, others, usable)
    )


def _is_usable(model: Arrays, before: Arrays) -> bool:
    """A mask may hold infinities of its own. The bound keeps the squares of float64 finite."""
    return all(((np.abs(a) < 1e38) | (a == before[n])).all() for n, a in model.items())
