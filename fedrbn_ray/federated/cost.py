"""The multiply-accumulates (MACs) of one training round after the warm-up."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from fractions import Fraction

from fedrbn_ray.config.schema import Settings
from fedrbn_ray.config.values import limit
from fedrbn_ray.datasets.users import User
from fedrbn_ray.federated.reports import RoundCost
from fedrbn_ray.methods.base import Passes

ROLES = ("st", "at")


def round_cost(
    settings: Settings,
    users: Sequence[User],
    passes: Sequence[Passes],
    forward: int,
    by_budget: Mapping[int, Passes] = {},
) -> RoundCost:
    """`passes` are those of an ST user, and of an AT user without a budget. Where a round draws
    only some of the users, this is the expected cost."""
    st, at = (each.macs(forward) for each in passes)
    own = {user: by_budget.get(user.budget or 0, passes[user.at]) for user in users}
    needed = [own[user].macs(forward) * len(user.train) * settings.local_epochs for user in users]
    padded = [_padded(user, settings) for user in users]
    paper = [own[user].paper_macs(forward) * _padded(user, settings) for user in users]
    total, drawn = len(users), limit(settings.users_per_round, len(users))
    typical = tuple(needed[place * total // drawn] for place in range(drawn))
    macs, paper_macs, images = (sum(each) * drawn // total for each in (needed, paper, padded))
    return RoundCost(macs, paper_macs, typical, images, (st, at))


def _padded(user: User, settings: Settings) -> int:
    batch = settings.batch_size
    return math.ceil(len(user.train) / batch) * batch * settings.local_epochs


def waived_by_the_paper(step: Counter[str], images: int) -> int:
    """It charges weight gradients to an attack, and then nothing for the clean loss."""
    return 3 * images if step["attack"] and step["backward"] > images else 0


def work_of(passes: Counter[str], user: User, settings: Settings) -> Counter[str]:
    """A user's round, from `Network.passes`, under keys such as `at.images`."""
    needed = passes["forward"] + 2 * passes["backward"] + passes["attack"]
    work = {"needed": needed, "paper": needed + passes["attack"] - passes["waived"]}
    work |= {"other": passes["other"], "backward": passes["backward"]}
    work |= {"images": len(user.train) * settings.local_epochs, "padded": _padded(user, settings)}
    return Counter({f"{ROLES[user.at]}.{key}": count for key, count in work.items()})


def counted_macs(
    work: Counter[str], settings: Settings, users: Sequence[User], forward: int, at_random: bool
) -> tuple[int, int] | None:
    """`macs` and `paper_macs` as the mean over the rounds in `work`, if there were enough.

    Users who are drawn `at_random` count by their expected number, as under the built-in methods,
    so that the luck of the draw makes no method look cheaper.
    """
    if not work["rounds"]:
        return None
    macs = paper = Fraction(0)
    for at, role in enumerate(ROLES):
        images = Fraction(work[f"{role}.images"], work["rounds"])
        padded = Fraction(work[f"{role}.padded"], work["rounds"])
        if at_random:
            share = Fraction(limit(settings.users_per_round, len(users)), len(users))
            images = share * settings.local_epochs * sum(len(u.train) for u in users if u.at == at)
            padded = share * sum(_padded(user, settings) for user in users if user.at == at)
        if seen := work[f"{role}.images"]:
            macs += (work[f"{role}.needed"] * forward + work[f"{role}.other"]) * images / seen
            paper += (work[f"{role}.paper"] * forward + work[f"{role}.other"]) * padded / seen
        elif images:
            return None
    return int(macs), int(paper)
