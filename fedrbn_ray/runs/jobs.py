"""One attack on one model, and what became of each image. All tables are made from these."""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedrbn_ray.config.attack import Attack
from fedrbn_ray.runs.folder import RunFolder
from fedrbn_ray.runs.layout import ATTACKS
from fedrbn_ray.utils.errors import InputError

Flags = NDArray[np.bool_]
REVISION = 2  # Raise it when an attack is fixed, so that `evaluate` runs it again.

# The fields that JSON holds as they are.
_PLAIN = ("samples", "check", "users", "place", "chance", "revision")


class Target(NamedTuple):
    """A model under a threat model. Its test images come in one order, whatever attacks them."""

    trial: str
    weights: str  # Their digest, as the trial's result has it.
    test_bn: str | None
    threat_model: str
    code: str | None  # The digest of the user's own model.


@dataclass(eq=False)
class Job:
    target: Target
    attack: Attack
    samples: int | str  # A user's first N test images, or all.
    check: bool  # Nobody asked for this attack, so it has no row in the summary.
    users: int
    place: int = 0  # In the order of asking.
    chance: float = 0  # In percent: the share of its images that the commonest class has.
    clean: dict[int, Flags] = field(default_factory=dict)
    attacked: dict[int, Flags] = field(default_factory=dict)
    warnings: set[str] = field(default_factory=set)
    revision: int = REVISION
    path: str | None = None  # Of the file that it was read from.

    @cached_property
    def key(self) -> str:
        what = json.dumps([self.target, self.attack, self.samples, self.check])
        name = re.sub(r"[^\w-]", "+", self.attack.name, flags=re.ASCII)
        return f"{name}-{hashlib.sha256(what.encode()).hexdigest()[:16]}"

    @property
    def finished(self) -> bool:
        return len(self.attacked) == self.users

    def of_users(self, users: Sequence[int]) -> "Job":
        clean, attacked = ({k: flags[k] for k in users} for flags in (self.clean, self.attacked))
        return replace(self, users=len(users), clean=clean, attacked=attacked)

    def save(self, run: RunFolder) -> None:
        content: dict[str, Any] = {"target": self.target._asdict(), "attack": self.attack._asdict()}
        content |= {name: getattr(self, name) for name in _PLAIN}
        content["warnings"] = sorted(self.warnings)
        for name, flags in {"clean": self.clean, "attacked": self.attacked}.items():
            content[name] = {k: "".join(np.where(flags[k], "1", "0")) for k in sorted(flags)}
        path = self.path or run.path(self.target.trial, f"{ATTACKS}/{self.key}.json")
        run.store.write(path, json.dumps(content, indent=1).encode())


def stored_jobs(run: RunFolder) -> dict[str, Job]:
    """Returns the attacks on the weights that the run's results are of, by their keys."""
    jobs = []
    for trial, result in run.tested.items():
        for path in run.attack_files(trial):
            try:
                job = _parse(json.loads(run.find(path) or b""), path)
            except (ValueError, KeyError, TypeError, AttributeError):
                raise InputError(f"{run.store}/{path} is damaged; delete it") from None
            if (job.target.trial, job.target.weights) == (trial, result.weights):
                jobs.append(job)
    return {job.key: job for job in sorted(jobs, key=lambda job: job.place)}


def _parse(content: dict[str, Any], path: str) -> Job:
    fields = {name: content[name] for name in _PLAIN}
    fields["warnings"] = set(content["warnings"])
    for name in ("clean", "attacked"):
        fields[name] = {int(user): np.array([*bits]) == "1" for user, bits in content[name].items()}
    return Job(Target(**content["target"]), Attack(**content["attack"]), path=path, **fields)
