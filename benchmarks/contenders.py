"""Running one job in the product, in the serial loop, in Flower and in Foolbox."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd
import torch

from benchmarks.measure import Measured, measure, row_times
from fedrbn_ray import api
from fedrbn_ray.config.request import resolve
from fedrbn_ray.config.spaces import load_space
from fedrbn_ray.datasets.loading import list_data, load_images
from fedrbn_ray.datasets.users import make_users

# A network namespace with loopback and nothing else.
_OFFLINE = [
    *("unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])),
    *("sh", "-c", 'ip link set lo up && exec "$@"', "sh", "env"),
    *("FLWR_TELEMETRY_ENABLED=0", "FLWR_DISABLE_UPDATE_CHECK=1", "RAY_USAGE_STATS_ENABLED=0"),
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0",
]
STEPS, RESTARTS = 100, 5
# What the product's actors do for themselves: keep freed memory.
_ALLOCATOR = [
    "env",
    "MALLOC_MMAP_MAX_=0",
    f"MALLOC_TRIM_THRESHOLD_={2**31 - 1}",
]


def write_noise(folder: Path, domains: int, count: int, side: int) -> None:
    """Time does not depend on what the images show. A fifth of them become the test split."""
    rng = np.random.default_rng(0)
    folder.mkdir()
    for domain in range(domains):
        images = rng.integers(256, size=(count, side, side, 3), dtype=np.uint8)
        np.savez(folder / f"domain{domain}.npz", images=images, labels=np.arange(count) % 10)


@dataclass(frozen=True)
class Job:
    settings: dict[str, Any]
    space: str | None = None
    noise: int = 0  # Made-up images of one domain, in place of the built-in data.

    def with_data(self, folder: Path) -> "Job":
        if not self.noise:
            return self
        write_noise(folder, 1, self.noise, self.settings["image_size"])
        return Job(self.settings | {"data": str(folder)}, self.space)

    def export(self, path: Path) -> Path:
        """The product's own trials and users' shares, for the baselines."""
        _, points = resolve(self.settings, space=load_space(self.space) if self.space else None)
        dataset = load_images(list_data(points[0].data), points[0].image_size)
        users = [
            [user.at]
            + [
                (torch.tensor(dataset.images[rows]), torch.tensor(dataset.labels[rows]))
                for rows in (user.train, user.val, user.test)
            ]
            for user in make_users(dataset.domains, points[0])
        ]
        torch.save({"trials": [point.model_dump() for point in points], "users": users}, path)
        return path


@dataclass(frozen=True)
class Outcome:
    seconds: float  # Of the whole command.
    peak_bytes: int
    round_seconds: float = 0  # The mean without the first round, which has no calibration.
    scores: list[list[float]] = field(default_factory=list)  # Each trial's RA, SA and worst RA.
    orchestration: float | None = None  # The share of a round that is no local epoch.
    macs: int | None = None
    norms: dict[str, float] = field(default_factory=dict)  # Of a baseline's last shared weights.
    whole_seconds: float | None = None  # Of the same rounds, with validation and a checkpoint.


def _fedrbn(command: list[Any], values: dict[str, Any], folder: Path) -> Measured:
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in values.items()]
    return measure([sys.executable, "-m", "fedrbn_ray", *command, *flags], folder / "log")


def product(job: Job, folder: Path, **launch: object) -> Outcome:
    command = ["tune", "--space", job.space] if job.space else ["train"]
    values = job.settings | launch | {"out": folder / "run"}
    with row_times(folder / "run/rounds.csv") as ends:
        measured = _fedrbn(command, values, folder)
    results, rounds = (pd.read_csv(folder / "run" / f"{n}.csv") for n in ("results", "rounds"))
    actors = json.loads((folder / "run/manifest.json").read_text())["hardware"]["actors"]
    timed = rounds[rounds["round"] > 1]
    seconds = float(timed["train_seconds"].mean())
    orchestration = 1 - float(timed["epoch_seconds"].mean()) / actors / seconds
    scores = results[["ra", "sa", "worst_ra"]].to_numpy().tolist()
    # Between two rows lie the first one's checkpoint, and the second one's training and validation.
    whole = (ends[-1] - ends[0]) / (len(ends) - 1)
    macs = int(results["macs"][0])
    return Outcome(*measured, seconds, scores, orchestration, macs, whole_seconds=whole)


def evaluate(job: Job, folder: Path, run: Path, **launch: object) -> Outcome:
    """The whole command, with its checks for masked gradients."""
    copy = shutil.copytree(run, folder / "run")
    values = launch | {"attack": "pgd", "steps": STEPS, "restarts": RESTARTS}
    measured = _fedrbn(["evaluate", copy], values, folder)
    scores = pd.read_csv(copy / "evaluations.csv")[["ra", "sa"]].to_numpy().tolist()
    return Outcome(*measured, scores=scores)


def foolbox(job: Job, folder: Path, run: Path, threads: int) -> Outcome:
    stored, files = api.load_run(run), (folder / "job.pt", folder / "outcome.json")
    users = [(stored.model(k), *stored.data(k)) for k in stored.users["user"]]
    torch.save((users, float(stored.results["epsilon"][0]), STEPS, RESTARTS), files[0])
    command = [sys.executable, "-m", "benchmarks.baselines.foolbox_pgd", *files, threads]
    measured = measure([*_ALLOCATOR, *command], folder / "log")
    return Outcome(*measured, scores=json.loads(files[1].read_text()))


def serial(job: Job, folder: Path, threads: int) -> Outcome:
    return _baseline([sys.executable, "-m", "benchmarks.baselines.serial"], job, folder, threads)


def flower(job: Job, folder: Path, python: Path, actors: int) -> Outcome:
    return _baseline([*_OFFLINE, python, "-m", "benchmarks.baselines.flower"], job, folder, actors)


def why_not_flower(python: Path) -> str | None:
    if not python.exists():
        return f"there is no {python}; `make benchmark` installs it"
    try:
        subprocess.run([*_OFFLINE, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        return "it needs `unshare --net` and `ip`, to keep its Ray off the network"
    return None


def _baseline(command: list[Any], job: Job, folder: Path, *more: object) -> Outcome:
    files = job.export(folder / "job.pt"), folder / "outcome.json"
    measured = measure([*_ALLOCATOR, *command, *files, *more], folder / "log")
    outcome = json.loads(files[1].read_text())
    means = {name: fmean(outcome[name][1:]) for name in outcome if name.endswith("_seconds")}
    return Outcome(*measured, **outcome | means)
