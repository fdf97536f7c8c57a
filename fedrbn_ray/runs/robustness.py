"""What the attacks on one model show together: the worst case, and signs of masked gradients."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean

from fedrbn_ray.config.attack import Attack
from fedrbn_ray.config.evaluation import HUGE_EPSILON, pgd
from fedrbn_ray.config.wording import value_text
from fedrbn_ray.federated.reports import percent
from fedrbn_ray.runs.jobs import Flags, Job, Target

# Square lowers the margin and PGD raises the cross-entropy, so either wins a few images fairly.
_MARGIN = 2
_CURVE = (0.25, 0.5, 1, 2, 4)
_CHECK_STEPS, _CHECK_QUERIES = 20, 300
_BLACK_BOX = {"square": "Square", "transfer": "transfer"}


def checks(target: Target, epsilon: float, samples: int, users: int) -> list[Job]:
    """RA against ε, up to a huge one, and a black-box attack to set beside PGD."""
    epsilon = epsilon or 8 / 255
    radii = [share * epsilon for share in _CURVE if share * epsilon < HUGE_EPSILON]
    attacks = [pgd(radius, _CHECK_STEPS) for radius in (*radii, HUGE_EPSILON)]
    attacks.append(Attack("square", epsilon, _CHECK_QUERIES))
    return [Job(target, attack, samples, True, users) for attack in attacks]


def accuracy(by_user: Mapping[int, Flags]) -> float:
    return fmean(map(percent, by_user.values()))


def within(job: Job, others: Sequence[Job]) -> list[Job]:
    """The attacks that were asked for, stay in the job's ball, and met all of its images."""
    if job.attack.corruption:  # It has no ball.
        return [job]
    # Under `released` every attack lands far outside its ball, so the balls are not nested.
    fits = operator.le if job.target.threat_model == "pixel" else operator.eq
    asked = [each for each in others if not each.check and each.attack.norm == job.attack.norm]
    in_ball = [each for each in asked if fits(each.attack.epsilon, job.attack.epsilon)]
    images = {user: len(flags) for user, flags in job.attacked.items()}
    met_all = [each for each in in_ball if all(len(each.attacked[k]) >= images[k] for k in images)]
    return [each for each in others if each is job or each in met_all]


def worst_case(job: Job, others: Sequence[Job]) -> dict[int, Flags]:
    """The job's images that are right, and that none of the attacks `within` it has turned."""
    worst = {user: flags.copy() for user, flags in job.clean.items()}
    for other in within(job, others):
        for user, flags in worst.items():
            flags &= other.attacked[user][: len(flags)]
    return worst


def signs_of_masking(jobs: Sequence[Job]) -> Iterator[str]:
    """`jobs` are one model's."""
    pgds = [job for job in jobs if job.attack.kind == "pgd"]
    for job in pgds:
        if job.attack[:2] == ("pgd", HUGE_EPSILON) and accuracy(job.attacked) > job.chance:
            yield (
                f"gradients may be masked: RA stays at {accuracy(job.attacked):.1f} where PGD may "
                f"change every pixel freely, and chance is {job.chance:.1f}"
            )
    for blind in (job for job in jobs if job.attack.kind in _BLACK_BOX):
        ball = blind.attack.norm, blind.attack.epsilon
        rivals = [job for job in pgds if (job.attack.norm, job.attack.epsilon) == ball]
        scores = [(_common_ra(blind, job), _common_ra(job, blind)) for job in rivals]
        if scores and all(black < white - _MARGIN for black, white in scores):
            black, white = min(scores, key=lambda pair: pair[1] - pair[0])
            yield (
                f"gradients may be masked: the black-box {_BLACK_BOX[blind.attack.kind]} attack "
                f"leaves RA {black:.1f} at ε={value_text('epsilon', blind.attack.epsilon)}, and "
                f"PGD {white:.1f}"
            )


def _common_ra(job: Job, other: Job) -> float:
    """The job's RA on the images that both jobs attacked."""
    survived = {user: flags & job.clean[user] for user, flags in job.attacked.items()}
    return accuracy({user: flags[: len(other.attacked[user])] for user, flags in survived.items()})
