"""The flow of `train` and `tune`: check everything, then start Ray, then print the table.

Imports are late where they cost seconds, so that `--help` and most mistakes answer at once.
"""

import itertools
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

from fedrbn_ray._cli.capture import output_to
from fedrbn_ray._errors import InputError
from fedrbn_ray._records import Trial
from fedrbn_ray._reports.run_folder import LOG, TUNE_STATE, RunFolder, check_unused
from fedrbn_ray._settings.schema import Launch, Settings

if TYPE_CHECKING:
    from fedrbn_ray._data.dataset import Dataset
    from fedrbn_ray._runtime.sizing import Plan


def run_experiment(
    launch: Launch, points: Sequence[Settings], space: str | None, dry_run: bool
) -> bool:
    """Returns whether every trial finished. `space` is None for `train`."""
    out = _out_folder(launch.out, space or "train")
    check_unused(out)

    from fedrbn_ray._data.loading import load_dataset

    dataset = load_dataset(points[0].data, points[0].image_size)

    from fedrbn_ray._federation.trials import make_trials
    from fedrbn_ray._reports.progress import Progress
    from fedrbn_ray._reports.provenance import provenance
    from fedrbn_ray._reports.table import make_console, print_results, print_trials
    from fedrbn_ray._runtime.cluster import join, start_local
    from fedrbn_ray._runtime.sizing import local_node, make_plan

    trials = make_trials(points, dataset)
    console = make_console()
    with ExitStack() as stack:
        nodes = stack.enter_context(join(launch.address)) if launch.address else [local_node()]
        plan = make_plan(launch, nodes, trials)
        if dry_run:
            console.print(_summary(trials, dataset, plan))
            print_trials(console, trials)
            return True

        about = {"command": "tune" if space else "train", "space": space, "preset": launch.preset}
        hardware = {"nodes": [node._asdict() for node in nodes], **asdict(plan)}
        folder = RunFolder(out, trials, about | provenance(dataset, hardware))
        console.print(_summary(trials, dataset, plan))
        stack.callback(console.print, f"\nFiles: {out} (Ray's log: {out / LOG})")
        stack.callback(print_results, console, folder.path)
        stack.callback(console.print)

        terminal = make_console(file=stack.enter_context(output_to(folder.path / LOG)))
        progress = stack.enter_context(Progress(terminal, trials, plan.concurrent_trials))
        if not launch.address:
            stack.enter_context(start_local(nodes[0]))
        from fedrbn_ray._runtime.sweep import run_trials

        tune_state = folder.path / TUNE_STATE
        run_trials(trials, dataset, plan, folder.trial_folders, tune_state, [folder, progress])
    return folder.finished


def _out_folder(out: str | None, name: str) -> Path:
    if out is None:
        stem = f"{name}-{datetime.now():%Y%m%d-%H%M%S}"
        paths = (Path("runs", f"{stem}-{n}" if n > 1 else stem) for n in itertools.count(1))
        return next(path for path in paths if not path.exists())
    if "://" in out:
        raise InputError(f"--out is {out!r}, but must be a folder, not a URI")
    return Path(out).expanduser()


def _summary(trials: Sequence[Trial], dataset: "Dataset", plan: "Plan") -> str:
    users = sorted({trial.users for trial in trials})
    share = f" and {plan.gpus_per_actor:g} GPU" if plan.gpus_per_actor else ""
    return (
        f"Data:   {', '.join(domain.name for domain in dataset.domains)}\n"
        f"Trials: {len(trials)} of {' or '.join(map(str, users))} users, "
        f"{plan.concurrent_trials} at a time\n"
        f"Actors: {plan.actors} a trial, with {plan.cpus_per_actor:g} CPU{share} each\n"
    )
