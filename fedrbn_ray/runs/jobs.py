"""One attack on one model, and what became of each image. All tables are made from these."""

import hashlib
import json
import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedrbn_ray.config.attack import Attack
from fedrbn_ray.runs.layout import EVALUATED_IMAGES
from fedrbn_ray.runs.reader import StoredRun
from fedrbn_ray.runs.store import Store
from fedrbn_ray.utils.errors import InputError

Flags = NDArray[np.bool_]
REVISION = 2  # Raise it when an attack is mended, so that `evaluate` runs it again.

_PLAIN = (
    "samples",
    "check",
    "users",
    "place",
    "chance",
    "revision",
)  # The fields that JSON holds as they are.


class Target(NamedTuple):
    """A model under a threat model. Its test images come in one order, whatever attacks them."""

    trial: str
    rounds: int  # More of them make another model.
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

    @cached_property
    def key(self) -> str:
        attack = [*self.attack]
        while len(attack) > 5 and attack[-1] in (None, "random"):  # Older keys lack later fields.
            attack.pop()
        what = json.dumps([self.target, attack, self.samples, self.check])
        name = re.sub(r"[^\w-]", "+", self.attack.name, flags=re.ASCII)
        return f"{name}-{hashlib.sha256(what.encode()).hexdigest()[:16]}"

    @property
    def finished(self) -> bool:
        return len(self.attacked) == self.users

    def of_users(self, users: range) -> "Job":
        clean, attacked = ({k: flags[k] for k in users} for flags in (self.clean, self.attacked))
        return replace(self, users=len(users), clean=clean, attacked=attacked)

    def save(self, store: Store) -> None:
        content: dict[str, Any] = {"target": self.target._asdict(), "attack": self.attack._asdict()}
        content |= {name: getattr(self, name) for name in _PLAIN}
        content["warnings"] = sorted(self.warnings)
        for name, flags in {"clean": self.clean, "attacked": self.attacked}.items():
            content[name] = {k: "".join(np.where(flags[k], "1", "0")) for k in sorted(flags)}
        store.write(f"{EVALUATED_IMAGES}/{self.key}.json", json.dumps(content, indent=1).encode())


def stored_jobs(run: StoredRun) -> dict[str, Job]:
    """Of the models that the run holds now."""
    jobs = []
    for name in (name for name in run.store.names(EVALUATED_IMAGES) if name.endswith(".json")):
        try:
            jobs.append(
                _parse({"revision": 1} | json.loads(run.read(f"{EVALUATED_IMAGES}/{name}")))
            )
        except (ValueError, KeyError, TypeError, AttributeError):
            raise InputError(
                f"{run.store}/{EVALUATED_IMAGES}/{name} is damaged; delete it"
            ) from None
    current = {(name, trial["settings"]["rounds"]) for name, trial in run.trials.items()}
    return {j.key: j for j in sorted(jobs, key=lambda j: j.place) if j.target[:2] in current}


def _parse(content: dict[str, Any]) -> Job:
    fields = {name: content[name] for name in _PLAIN}
    fields["warnings"] = set(content["warnings"])
    for name in ("clean", "attacked"):
        fields[name] = {int(user): np.array([*bits]) == "1" for user, bits in content[name].items()}
    return Job(Target(**content["target"]), Attack(**content["attack"]), **fields)
