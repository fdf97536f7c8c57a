"""Scores that a model cannot raise by favouring the commonest class."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np

from fedrbn_ray.datasets.users import User
from fedrbn_ray.federated.reports import Outcome
from fedrbn_ray.utils.grouping import grouped


def balanced_scores(users: Sequence[User], outcomes: Sequence[Outcome]) -> dict[str, float]:
    """Each is the mean over domains: a user has too few images of a rare class, and pooling the
    domains would reward a model for knowing each one's commonest class."""
    domains = grouped(users, lambda user: user.domain)
    scores = [_of_a_domain([outcomes[user.id] for user in domain]) for domain in domains]
    sizes = [len(domain) for domain in domains]
    return {name: 100 * fmean([each[name] for each in scores], sizes) for name in scores[0]}


def _of_a_domain(outcomes: Sequence[Outcome]) -> dict[str, float]:
    labels, clean, attacked = (
        np.concatenate([getattr(each, name) for each in outcomes])
        for name in ("labels", "clean", "attacked")
    )
    # Every user counts the same, as in RA and SA.
    weights = np.concatenate([np.full(len(each.clean), 1 / len(each.clean)) for each in outcomes])
    shares = np.bincount(labels, weights)
    ra, sa = (
        np.mean(np.bincount(labels, weights * right)[shares > 0] / shares[shares > 0])
        for right in (attacked, clean)
    )
    return {"balanced_ra": ra, "balanced_sa": sa, "majority_sa": shares.max() / len(outcomes)}
