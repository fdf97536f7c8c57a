"""All that one seed of a configuration was scored on, image by image where that is stored."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from math import isfinite
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedrbn_ray.config.attack import Attack
from fedrbn_ray.config.wording import attack_text
from fedrbn_ray.federated.reports import Outcome
from fedrbn_ray.reporting.configurations import ASR, MEASURES, SeedResult
from fedrbn_ray.reporting.corruptions import corruptions_text
from fedrbn_ray.reporting.uncertainty import Sample, UserImages
from fedrbn_ray.runs.jobs import Job
from fedrbn_ray.utils.grouping import grouped

_Right = Mapping[int, NDArray[Any]]  # By user.
_FLAGS = {"ra": "attacked", "worst_ra": "worst", "sa": "clean"}


def samples(seed: SeedResult, own: Attack, metrics: Sequence[str] = ()) -> dict[str, Sample]:
    """By measure: RA, worst RA, SA, ASR, and each attack of `evaluate` but the run's `own`."""
    users, stored = seed.users, seed.run.outcomes(seed.trial, seed.test_bn)
    domains = dict(zip(users["user"], users["domain"], strict=True))
    unseen = users[users["role"] == "unseen"]
    found, units = {}, _units(seed.run.manifest["data"])
    known = {name: text for name, text in MEASURES.items() if seed.has(name)}
    for who, ids in {"": seed.scored_users["user"], "unseen ": unseen["user"]}.items():
        if ids.empty:
            continue
        measures = dict(_evaluated(seed, own))
        means = {name: seed.result[who.replace(" ", "_") + name] for name in metrics}
        if stored:
            own_test = {text: _flags(stored.by_user, name, ids) for name, text in known.items()}
            for name, right in (own_test | measures).items():
                rows = {k: units(stored.by_user[k].images[: len(right[k])]) for k in ids}
                found[who + name] = Sample.of(
                    [UserImages(domains[k], rows[k], right[k]) for k in ids]
                )
        else:
            scores = {text: seed.result[who.replace(" ", "_") + n] for n, text in known.items()}
            scores |= {
                n: 100 * fmean(right[k].mean() for k in ids) for n, right in measures.items()
            }
            found |= {who + name: Sample(score) for name, score in scores.items()}
        found |= {who + name: Sample(mean) for name, mean in means.items() if isfinite(mean)}
    return found | {text: Sample(seed.result[n]) for n, text in ASR.items() if seed.has(n)}


def _flags(outcomes: Sequence[Outcome], measure: str, users: Iterable[int]) -> _Right:
    return {k: getattr(outcomes[k], _FLAGS[measure]) for k in users}


def _units(data: Mapping[str, Any]) -> Callable[[NDArray[Any]], NDArray[Any]]:
    """Returns the map from rows to independent draws. A patient's images are only one."""
    if not (sizes := data.get("groups")):
        return lambda rows: rows
    return np.arange(len(sizes)).repeat(sizes).take


def _evaluated(seed: SeedResult, own: Attack) -> Iterator[tuple[str, _Right]]:
    """Those that the tables show."""
    codes = {row["code"] if isinstance(row["code"], str) else None for row in seed.evaluated}
    jobs = [job for job in seed.jobs if job.target.code in codes and job.finished and not job.check]
    threat_model = seed.run.trials[seed.trial]["settings"]["threat_model"]

    def row(job: Job) -> dict[str, Any]:
        return job.attack.row() | job.target._asdict()

    for same in grouped(jobs, lambda job: job.samples if job.attack.corruption else job.key):
        job = same[0]
        if (job.attack, job.samples, job.target.threat_model) != (own, "all", threat_model):
            name = (
                corruptions_text([*map(row, same)])
                if job.attack.corruption
                else attack_text(row(job))
            )
            name += "" if job.samples == "all" else f", {job.samples} images a user"
            right = {k: np.mean([each.attacked[k] for each in same], 0) for k in job.attacked}
            yield f"RA under {name}", right
