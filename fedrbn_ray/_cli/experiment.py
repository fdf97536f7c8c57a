"""The flow of `train` and `tune`: check everything, then start Ray, then print the table.

Imports are late where they cost seconds, so that `--help` and most mistakes answer at once.
"""

import itertools
import shlex
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

from fedrbn_ray._cli.capture import output_to
from fedrbn_ray._cli.exit_status import stop_on_sigterm
from fedrbn_ray._errors import InputError, StorageError
from fedrbn_ray._records import LeftOut, Trial
from fedrbn_ray._reports.run_folder import LOG, REPORT, REPORT_FILES, RunFolder, check_usable
from fedrbn_ray._settings.schema import Launch, Settings
from fedrbn_ray._settings.spaces import Space
from fedrbn_ray._storage.lock import sole_writer
from fedrbn_ray._storage.store import Folder, Store, open_store

if TYPE_CHECKING:
    from fedrbn_ray._data.dataset import Dataset
    from fedrbn_ray._data.listing import Listing
    from fedrbn_ray._runtime.sizing import Node, Plan


def run_experiment(
    launch: Launch, points: Sequence[Settings], space: Space | None, dry_run: bool, resume: bool
) -> bool:
    """Returns whether every trial finished. `space` is None for `train`."""
    if resume and launch.out is None:
        raise InputError("--resume needs --out, the run to continue")
    out = launch.out or _new_folder(space.name if space else "train")
    store = open_store(out)
    check_usable(store, resume)
    if not space and points[0].at_domains == "each":
        raise InputError("at_domains 'each' makes a trial for each domain, so it needs tune")

    from fedrbn_ray._data.loading import list_data, load_images

    listing = list_data(points[0].data)
    for pool_images in {settings.pool_images for settings in points}:
        listing.check_first(pool_images)

    from fedrbn_ray._federation.trials import make_trials, without_too_large
    from fedrbn_ray._reports.formats import print_table
    from fedrbn_ray._reports.provenance import provenance
    from fedrbn_ray._reports.summary import trial_table
    from fedrbn_ray._runtime.cluster import job_address, join
    from fedrbn_ray._runtime.sizing import local_node, make_plan
    from fedrbn_ray._terminal import make_console

    # A built-in space must work with any data. In the user's own, every point is wanted.
    points, left_out = without_too_large(points) if space and space.builtin else (points, [])
    trials = make_trials(points, listing.domains, len(listing.classes))
    launch = launch.model_copy(update={"address": launch.address or job_address()})
    console = make_console()
    with ExitStack() as stack:
        nodes = stack.enter_context(join(launch.address)) if launch.address else [local_node()]
        stop_on_sigterm()
        plan = make_plan(launch, nodes, trials)
        if dry_run:
            console.print(_summary(trials, left_out, listing, plan))
            print_table(console, trial_table(trials))
            if missing := listing.missing():
                console.print(f"A real run would stop: {missing}")
            return True

        dataset = load_images(listing, points[0].image_size)
        listing = replace(listing, notes=[*listing.notes, *dataset.overlap_notes()])
        about = {
            "command": "tune" if space else "train",
            "space": space and space.name,
            "preset": launch.preset,
            "left_out": [each._asdict() for each in left_out],
        }
        hardware = {"nodes": [node._asdict() for node in nodes], **asdict(plan)}
        origin = provenance(listing, dataset, hardware)
        try:
            stack.enter_context(sole_writer(store))
            if isinstance(store, Folder):
                folder = RunFolder(store.path, trials, about | origin, resume)
            else:
                copy = Path(stack.enter_context(tempfile.TemporaryDirectory()), "run")
                folder = RunFolder(copy, trials, about | origin, resume, remote=store)
        except StorageError as error:  # Nothing has run yet, and another --out would mend it.
            raise InputError(str(error)) from None

        left = [trial for trial in trials if not folder.is_finished(trial)]
        if len(left) < len(trials):
            console.print(f"Resuming: {len(trials) - len(left)} of {len(trials)} trials are done")
        if folder.superseded:
            console.print(f"Extending: the tables so far are kept in {folder.superseded}/")
        if left:
            plan = make_plan(launch, nodes, left)
            console.print(_summary(left, left_out, listing, plan))
        shown = out if isinstance(store, Folder) else str(store)
        try:
            if left:
                local = None if launch.address else nodes[0]
                _train(left, dataset, origin["data"]["fingerprint"], plan, local, store, folder)
        finally:
            if not folder.finished:
                print("To go on:", _resume_command(about["command"], out, launch, resume))
            _print_results(folder.path, shown, space)
            with suppress(StorageError):
                folder.files.upload(LOG)
        if space:  # Not after Ctrl-C, which should end the command at once.
            from fedrbn_ray._reports.cells import gather
            from fedrbn_ray._reports.report import write_report

            write_report(gather([folder.path]))
            folder.files.upload(REPORT, REPORT_FILES)
            console.print(f"Report: {shown.rstrip('/')}/{REPORT}")
    return folder.finished


def _train(
    trials: Sequence[Trial],
    dataset: "Dataset",
    fingerprint: str,
    plan: "Plan",
    local: "Node | None",
    store: Store,
    folder: RunFolder,
) -> None:
    """On a new Ray on the `local` node, or else on the cluster that was joined."""
    from fedrbn_ray._reports.progress import Progress
    from fedrbn_ray._runtime.cluster import start_local
    from fedrbn_ray._terminal import make_console

    with ExitStack() as stack:
        terminal = make_console(file=stack.enter_context(output_to(folder.path / LOG)))
        progress = stack.enter_context(Progress(terminal, trials, plan.concurrent_trials))
        if local:
            stack.enter_context(start_local(local))
            stop_on_sigterm()
        from fedrbn_ray._runtime.driver import SweepContext
        from fedrbn_ray._runtime.sweep import run_trials, share

        shared = share(dataset if local else dataset.portable())
        context = SweepContext(plan, shared, fingerprint, store, folder.trial_folders)
        run_trials(trials, context, [folder, progress])


def _print_results(path: Path, shown: str, space: Space | None) -> None:
    from fedrbn_ray._reports.cells import gather
    from fedrbn_ray._reports.tables import TABLES, print_tables
    from fedrbn_ray._terminal import make_console

    console = make_console()
    console.print()
    papers = [kind for kind in ("benchmark", "ablation") if space and space.name == kind]
    results = gather([path])
    print_tables(console, results, ["summary", *papers])
    for kind in papers:
        if TABLES["summary"](results) and not TABLES[kind](results):
            console.print(f"No {kind} table: these are not the paper's AT settings and test BNs.")
    console.print(f"\nFiles: {shown} (Ray's log: {shown.rstrip('/')}/{LOG})")


def _resume_command(command: object, out: str, launch: Launch, resume: bool) -> str:
    flags = sys.argv[1:]
    if flags[:1] == [command]:  # Started as `fedrbn train`.
        flags = flags[1:]
    more = ["--out", out] * (launch.out is None) + ["--resume"] * (not resume)
    return shlex.join([sys.executable, "-m", f"fedrbn_ray.{command}", *flags, *more])


def _new_folder(name: str) -> str:
    stem = f"{name}-{datetime.now():%Y%m%d-%H%M%S}"
    paths = (Path("runs", f"{stem}-{n}" if n > 1 else stem) for n in itertools.count(1))
    return str(next(path for path in paths if not path.exists()))


def _summary(
    trials: Sequence[Trial], left_out: Sequence[LeftOut], listing: "Listing", plan: "Plan"
) -> str:
    from fedrbn_ray._reports.formats import printable

    def span(counts: set[int]) -> str:
        return f"{min(counts)} to {max(counts)}" if len(counts) > 1 else str(min(counts))

    users, at_users = span({t.users for t in trials}), span({t.at_users for t in trials})
    share = f" and {plan.gpus_per_actor:g} GPU" if plan.gpus_per_actor else ""
    lines = [
        f"Data:   {', '.join(domain.name for domain in listing.domains)} ({listing.layout})",
        f"Users:  {users}, of whom {at_users} AT",
        f"Trials: {len(trials)}, {plan.concurrent_trials} at a time",
        f"Actors: {plan.actors} a trial, with {plan.cpus_per_actor:g} CPU{share} each",
        *(f"Left out: {each.cause}" for each in left_out),
        *(f"Note: {note}" for note in listing.notes),
    ]
    return "".join(f"{printable(line)}\n" for line in lines)
