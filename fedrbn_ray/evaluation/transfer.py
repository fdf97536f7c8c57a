"""Whose model the images of a transfer attack are made on."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

from fedrbn_ray.config.evaluation import Choice, Evaluation
from fedrbn_ray.evaluation.stored_model import StoredModel, load_model
from fedrbn_ray.runs.layout import MODEL
from fedrbn_ray.runs.reader import StoredRun
from fedrbn_ray.runs.result import file_digest
from fedrbn_ray.utils.errors import InputError
from fedrbn_ray.utils.text import listed


@dataclass(frozen=True)
class _Trial:
    run: StoredRun
    name: str

    @cached_property
    def digest(self) -> str:
        """A trial may be trained anew under its old name."""
        return file_digest(self.run.read(self.name, MODEL))

    @cached_property
    def model(self) -> StoredModel:
        """As its own run tested it, and from pixels to logits."""
        return load_model(self.run, self.name, Choice(), threat_model="pixel")

    @cached_property
    def domains(self) -> dict[int, str]:
        """Of its users."""
        return {row["user"]: row["domain"] for row in self.run.tested[self.name].users}

    @property
    def users(self) -> int:
        return len(self.domains)


class Source:
    """Another user of the target's own trial, unless a trial is named."""

    def __init__(self, target: _Trial, trial: _Trial | None, user: int | None, text: str) -> None:
        self._target, self._trial, self._user, self.text = target, trial, user, text

    @property
    def model(self) -> StoredModel | None:
        return self._trial.model if self._trial else None

    def is_target(self) -> bool:
        """The attack would then be a white-box one."""
        if not self._trial:
            return False
        return (self._trial.name, self._trial.digest) == (self._target.name, self._target.digest)

    def check(self) -> None:
        target, trial = self._target, self._target.name
        source = self._trial or target
        if self._user is not None and self._user >= source.users:
            users = f"the users of {source.name} are 0 to {source.users - 1}"
            raise InputError(f"--source-user is {self._user}, but {users}")
        if not self._trial and target.users < 2:
            raise InputError(f"{trial} has one user, so a transfer attack needs --source-trial")
        theirs, ours = (
            {"classes": each.run.classes, "image_size": each.run.settings(each.name).image_size}
            for each in (source, target)
        )
        for name in (name for name in ours if theirs[name] != ours[name]):
            raise InputError(f"the source has the {name} {theirs[name]}, and {trial} {ours[name]}")
        if self._user is None and source.domains != target.domains:
            raise InputError(
                f"the {source.users} users of the source are not the {target.users} of {trial}, "
                "domain for domain; choose one with --source-user, or other trials with --trial"
            )

    def user(self, victim: int, users: int) -> int:
        if self._trial:
            return victim if self._user is None else self._user
        return (victim + 1) % users if self._user in (None, victim) else int(self._user or 0)


def sources(run: StoredRun, asked: Evaluation) -> dict[str, Source]:
    """For each trial that is attacked."""
    user, targets = asked.source_user, [_Trial(run, name) for name in run.finished(asked.trial)]
    whose = "" if user is None else f"user {user}"
    if not (asked.source_run or asked.source_trial):
        return {t.name: Source(t, None, user, whose or "the next user") for t in targets}
    other, named = StoredRun(asked.source_run) if asked.source_run else run, asked.source_trial
    seeds = [name for name in other.finished(None) if name.rpartition("_seed=")[0] == named]
    name, *more = seeds or other.finished(named)
    if more and not seeds:
        raise InputError(
            "name one trial with --source-trial, or leave out its _seed=N to go seed for seed: "
            f"{listed([name, *more])}"
        )
    by_seed = {other.settings(each).seed: _Trial(other, each) for each in [name, *more]}
    digest = hashlib.sha256("".join(t.digest for t in by_seed.values()).encode()).hexdigest()[:6]
    text = f"{whose and whose + ' of '}{named if seeds else name}@{digest}"
    found = {}
    for target in targets:
        seed = run.settings(target.name).seed if seeds else min(by_seed)
        if seed not in by_seed:
            raise InputError(f"the source {named} has no seed {seed}, which {target.name} needs")
        found[target.name] = Source(target, by_seed[seed], user, text)
    return found
