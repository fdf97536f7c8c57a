"""The flow of `evaluate`: find the jobs that are left, deal their users to actors, write tables."""

import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fedrbn_ray import _plugins
from fedrbn_ray._cli.ray_session import RaySession
from fedrbn_ray._data.dataset import Dataset
from fedrbn_ray._data.users import make_users
from fedrbn_ray._errors import EvaluationError, InputError, StorageError, require
from fedrbn_ray._evaluation.jobs import Job, Target, checks, stored_jobs
from fedrbn_ray._evaluation.stored_model import load_model, model_reference, tested_bn
from fedrbn_ray._evaluation.stored_run import StoredRun
from fedrbn_ray._evaluation.tables import Evaluations
from fedrbn_ray._federation.messages import AttackTask, Broadcast
from fedrbn_ray._reports.cells import grouped
from fedrbn_ray._reports.run_folder import EVALUATION_FILES, EVALUATIONS, LOG
from fedrbn_ray._runtime.sizing import evaluation_plan
from fedrbn_ray._settings.attacks import Evaluation
from fedrbn_ray._settings.schema import Launch
from fedrbn_ray._settings.values import limit
from fedrbn_ray._storage.lock import sole_writer
from fedrbn_ray._storage.store import Folder
from fedrbn_ray._terminal import make_console, progress_bar

if TYPE_CHECKING:
    from fedrbn_ray._runtime.pool import ActorPool

_SECONDS_BETWEEN_SAVES = 2


def run_evaluation(run: StoredRun, asked: Evaluation, launch: Launch) -> None:
    if "autoattack" in asked.attack:
        require("pyautoattack", "--attack autoattack", extra="autoattack")
    with ExitStack() as stack:
        try:
            stack.enter_context(sole_writer(run.store))
        except StorageError as error:
            raise InputError(str(error)) from None
        known = stored_jobs(run)
        place = 1 + max((job.place for job in known.values()), default=0)
        wanted: list[Job] = []
        for job in (job for trial in run.finished(asked.trial) for job in _jobs(run, trial, asked)):
            job.place = place + len(wanted)
            wanted.append(known.setdefault(job.key, job))
        console = make_console()
        if left := [job for job in dict.fromkeys(wanted) if not job.finished]:
            _attack(run, asked, left, RaySession(launch, stack), stack)
            console.print()
        tables = Evaluations(run, list(known.values()))
        tables.write()
    tables.print(console, wanted)
    console.print(f"\nFiles: {run.store}/{EVALUATIONS}, and {EVALUATION_FILES}/ beside it")


def _jobs(run: StoredRun, trial: str, asked: Evaluation) -> list[Job]:
    settings, entry = run.settings(trial), run.trials[trial]
    threat_model = asked.threat_model or settings.threat_model
    if settings.normalize == "none":
        threat_model = "pixel"  # The two are the same on unscaled images.
    if threat_model == "released" and not set(asked.attack) <= {"fgsm", "pgd"}:
        raise InputError(
            f"{trial} would be attacked under the threat model 'released', which only fgsm and "
            "pgd can follow; pass --threat-model pixel"
        )
    reference = model_reference(run, trial, asked)
    code = _plugins.digest_of(reference) if _plugins.is_reference(reference) else None
    target = Target(
        trial, settings.rounds, tested_bn(run, trial, asked.test_bn), threat_model, code
    )
    most = max(int(row["test_images"]) for row in run.users if row["trial"] == trial)
    samples = asked.test_samples if limit(asked.test_samples, most) < most else "all"
    jobs = [Job(target, each, samples, False, entry["users"]) for each in asked.attacks(settings)]
    if asked.check_samples and threat_model == "pixel":
        images = min(asked.check_samples, limit(samples, most) * entry["users"])
        jobs += checks(target, settings.epsilon, images, entry["users"])
    return jobs


def _attack(
    run: StoredRun, asked: Evaluation, jobs: Sequence[Job], session: RaySession, stack: ExitStack
) -> None:
    by_target = grouped(jobs, lambda job: job.target)
    dataset = run.dataset(run.settings(jobs[0].target.trial), asked.data)
    # Each is loaded here once, so that bad weights are refused before hours of work.
    sizes, references = [], []
    for job, *_ in by_target:
        model = load_model(run, job.target.trial, asked)
        sizes.append(sum(array.nbytes for array in (model.shared | model.local[0]).values()))
        references.append(model.recipe.settings.model)
    total, done = sum(job.users for job in jobs), sum(len(job.attacked) for job in jobs)
    plan = evaluation_plan(session.launch, session.nodes, max(sizes), total - done)
    plugins = _plugins.packed(references)
    local = run.store.path if isinstance(run.store, Folder) else None
    log = (local or Path(stack.enter_context(tempfile.TemporaryDirectory()))) / LOG
    if done:
        print(f"Resuming: {done} of {total} attacks on users are done")

    with session.running(dataset, log) as (terminal, images):
        from fedrbn_ray._runtime.causes import describe
        from fedrbn_ray._runtime.pool import ActorPool

        try:
            pool = ActorPool(plan, images, plugins, terminal.print)
            with progress_bar("Attacks on users", total, done, terminal) as advance:
                for each in by_target:
                    _attack_model(run, asked, each, dataset, pool, advance)
        except (InputError, StorageError):
            raise
        except Exception as error:
            raise EvaluationError(
                f"{describe(error)}; the same command goes on from here"
            ) from None


def _attack_model(
    run: StoredRun,
    asked: Evaluation,
    jobs: Sequence[Job],
    dataset: Dataset,
    pool: "ActorPool",
    advance: Callable[[int], None],
) -> None:
    target, by_key = jobs[0].target, {job.key: job for job in jobs}
    model = load_model(run, target.trial, asked, target.threat_model)
    users = make_users(dataset.domains, model.recipe.settings, dataset.labels)
    tasks = []
    for job in jobs:
        rows = [user.test[: limit(job.samples, len(user.test))] for user in users]
        labels = dataset.labels[np.concatenate(rows)]
        job.chance = 100 * int(np.bincount(labels).max()) / len(labels)
        job.warnings.update(model.warnings)
        tasks += [
            AttackTask(job.key, k, rows[k], model.local[k], model.bn, job.attack)
            for k in range(len(users))
            if k not in job.attacked
        ]
    unsaved, due = set[Job](), 0.0
    try:
        for verdict in pool.attack(Broadcast(model.recipe, model.shared, model.round), tasks):
            unsaved.add(job := by_key[verdict.job])
            job.warnings |= verdict.warnings
            job.clean[verdict.user] = np.array(verdict.clean)
            job.attacked[verdict.user] = np.array(verdict.attacked)
            advance(1)
            while unsaved and time.monotonic() > due:
                unsaved.pop().save(run.store)
                due = 0 if unsaved else time.monotonic() + _SECONDS_BETWEEN_SAVES
    finally:
        for job in unsaved:
            job.save(run.store)
