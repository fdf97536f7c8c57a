"""Run folders without Ray: with scores that a test dictates, or trained in this process."""

import io
import json
import threading
from contextlib import contextmanager, suppress
from unittest import mock

import numpy as np
from support import make_trials
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fedrbn_ray.config.attack import Attack
from fedrbn_ray.config.request import Request, resolve
from fedrbn_ray.config.spaces import load_space
from fedrbn_ray.datasets.dataset import Domain
from fedrbn_ray.datasets.users import divide
from fedrbn_ray.experiments.run import run_experiment
from fedrbn_ray.federated.reports import RoundReport, Score, UserReport
from fedrbn_ray.federated.reports import Tested as Scores
from fedrbn_ray.reporting.results import gather
from fedrbn_ray.reporting.tables.kinds import print_tables
from fedrbn_ray.runs.files import RunFiles
from fedrbn_ray.runs.folder import RunFolder
from fedrbn_ray.runs.jobs import Job, Target
from fedrbn_ray.runs.opening import Resume, open_run
from fedrbn_ray.runs.records import Finished, Placement
from fedrbn_ray.runs.store import Folder
from fedrbn_ray.utils.terminal import make_console

ABOUT = {"command": "tune", "space": "space", "left_out": [], "code": {}}


def space_of(path, space):
    """By its name, or from its text."""
    if ":" in space:
        (file := path.with_suffix(".yaml")).write_text(space)
        space = str(file)
    return load_space(space)


def writer(path, trials, about, resume=False):
    return open_run(RunFiles(Folder(path), path), trials, about, Resume() if resume else None)


class Dictated:
    def __init__(
        self,
        path,
        space,
        seeds=1,
        domains=("MNIST", "SVHN"),
        pixels="0" * 64,
        resume=False,
        release="1",
        images=(100, 50),
        classes="0123456789",
        **flags,
    ):
        pool, test = images
        self.path, self.domains = path, [Domain(name, range(pool), range(test)) for name in domains]
        points = resolve(flags, space=space_of(path, space), seeds=seeds)[1]
        self.labels = np.arange(max(images)) % 10
        self.trials = make_trials(points, self.domains, 10, self.labels)
        data = {"fingerprint": pixels, "notes": [], "classes": list(classes)}
        about = {"created": "", "packages": {"torch": "", "ray": "", "fedrbn-ray": release}}
        about["data"] = data | {"domains": {name: {"pool": pool, "test": test} for name in domains}}
        self.folder = writer(path, self.trials, ABOUT | about, resume)

    def finish(self, trial, ra, val=50, device="cpu", gap=10):
        """ST users score `gap` below `ra`, unseen ones 20, and each further test-time BN 1 more."""
        tests = {}
        for more, bn in enumerate(trial.test_bns):
            seen, unseen = divide(self.domains, trial.settings, self.labels)
            users = [
                UserReport(
                    u.id, u.domain, "AT" if u.at else "ST", 9, 9, ra + more - gap * (not u.at), 80
                )
                for u in seen
            ]
            users += [UserReport(u.id, u.domain, "unseen", 9, 9, ra - 20, 70) for u in unseen]
            apart = Score(ra - 20, 70) if unseen else None
            tests[bn] = Scores(Score(val, val), Score(ra + more, 80), users, apart)
        self.folder.on_round(trial, RoundReport(1, 1, {"clean": 2}, Score(val, val)))
        report = Finished(1, tests, None, [], weights=f"after {trial.settings.rounds}", files={})
        self.folder.on_finish(trial, report, [Placement("", 1, 1, 0, [], device, "", 1)])

    def finish_all(self, ra=lambda settings: 40, **more):
        for trial in self.trials:
            self.finish(trial, ra(trial.settings), **more)
        return self.path

    def evaluated(self, samples=100, **changes):
        """With every result attacked once more, on 100 images a user, and to the same scores."""
        run, attack = RunFolder(Folder(self.path)), Attack("fgsm", 0.1, 1)._replace(**changes)
        for name, result in run.tested.items():
            for row in result.scores:
                target = Target(name, result.weights, row["test_bn"], row["threat_model"], None)
                users = range(row["users"] + row["unseen_users"])
                job = Job(target, attack, samples, False, len(users))
                job.clean = dict.fromkeys(users, np.arange(100) < row["sa"])
                job.attacked = dict.fromkeys(users, np.arange(100) < row["ra"])
                job.save(run)
        return self.path


def as_format_1(path):
    """Leaves a run that has no attacks only with its tables, as the first format had them."""
    for file in [*path.rglob("result.json"), *path.rglob("rounds.jsonl")]:
        file.unlink()
    stored = json.loads((path / "manifest.json").read_text())
    (path / "manifest.json").write_text(json.dumps(stored | {"format_version": 1}))
    return path


@contextmanager
def interrupted_after(changes):
    """Presses Ctrl-C at the next write or deletion in a folder. Yields a list that tells of it."""
    interrupted, left = [], iter(range(changes, -(10**6), -1))

    def counted(change):
        def call(*arguments):
            if threading.current_thread() is threading.main_thread() and next(left) == 0:
                interrupted.append(arguments)
                raise KeyboardInterrupt
            return change(*arguments)

        return call

    patches = {name: counted(getattr(Folder, name)) for name in ("writing", "delete")}
    with mock.patch.multiple(Folder, **patches), suppress(KeyboardInterrupt):
        yield interrupted


def without_figures():
    """They take seconds."""
    return mock.patch("fedrbn_ray.reporting.report.FIGURES", {})


def trained(path, space, **flags):
    request = Request(flags | {"out": str(path), "backend": "local"}, space=space_of(path, space))
    with without_figures():
        assert run_experiment(request, dry_run=False, resume=False).finished
    return path


def printed(*folders, kind="summary", **options):
    console = make_console(file=io.StringIO(), **options)
    print_tables(console, gather(folders), [kind])
    return [" ".join(line.split()) for line in console.file.getvalue().splitlines()]


def scalars(folder, tag):
    events = EventAccumulator(str(folder)).Reload()
    return {event.step: event.value for event in events.Scalars(tag)}, len(events.Scalars(tag))
