"""The flow of `train` and `tune`: check everything, then start Ray, then print the table.

Imports are late where they cost seconds, so that `--help` and most mistakes answer at once.
"""

import itertools
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

from fedrbn_ray._cli.capture import output_to
from fedrbn_ray._errors import InputError
from fedrbn_ray._records import LeftOut, Trial
from fedrbn_ray._reports.run_folder import LOG, REPORT, TUNE_STATE, RunFolder, check_unused
from fedrbn_ray._settings.schema import Launch, Settings
from fedrbn_ray._settings.spaces import Space

if TYPE_CHECKING:
    from fedrbn_ray._data.listing import Listing
    from fedrbn_ray._runtime.sizing import Plan


def run_experiment(
    launch: Launch, points: Sequence[Settings], space: Space | None, dry_run: bool
) -> bool:
    """Returns whether every trial finished. `space` is None for `train`."""
    out = _out_folder(launch.out, space.name if space else "train")
    check_unused(out)
    if not space and points[0].at_domains == "each":
        raise InputError("at_domains 'each' makes a trial for each domain, so it needs tune")

    from fedrbn_ray._data.loading import list_data, load_images

    listing = list_data(points[0].data)
    for pool_images in {settings.pool_images for settings in points}:
        listing.check_first(pool_images)

    from fedrbn_ray._federation.trials import make_trials, without_too_large
    from fedrbn_ray._reports.formats import print_table
    from fedrbn_ray._reports.progress import Progress
    from fedrbn_ray._reports.provenance import provenance
    from fedrbn_ray._reports.summary import trial_table
    from fedrbn_ray._runtime.cluster import join, start_local
    from fedrbn_ray._runtime.sizing import local_node, make_plan
    from fedrbn_ray._terminal import make_console

    # A built-in space must work with any data. In the user's own, every point is wanted.
    points, left_out = without_too_large(points) if space and space.builtin else (points, [])
    trials = make_trials(points, listing.domains, len(listing.classes))
    console = make_console()
    with ExitStack() as stack:
        nodes = stack.enter_context(join(launch.address)) if launch.address else [local_node()]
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
        folder = RunFolder(out, trials, about | provenance(listing, dataset, hardware))
        console.print(_summary(trials, left_out, listing, plan))
        stack.callback(_print_results, out, space)

        terminal = make_console(file=stack.enter_context(output_to(folder.path / LOG)))
        progress = stack.enter_context(Progress(terminal, trials, plan.concurrent_trials))
        if launch.address:
            dataset = dataset.portable()
        else:
            stack.enter_context(start_local(nodes[0]))
        from fedrbn_ray._runtime.sweep import run_trials

        tune_state = folder.path / TUNE_STATE
        run_trials(trials, dataset, plan, folder.trial_folders, tune_state, [folder, progress])
    if space:  # Not after Ctrl-C, which should end the command at once.
        from fedrbn_ray._reports.cells import gather
        from fedrbn_ray._reports.report import write_report

        write_report(gather([out]))
        console.print(f"Report: {out / REPORT}")
    return folder.finished


def _print_results(out: Path, space: Space | None) -> None:
    from fedrbn_ray._reports.cells import gather
    from fedrbn_ray._reports.tables import TABLES, print_tables
    from fedrbn_ray._terminal import make_console

    console = make_console()
    console.print()
    papers = [kind for kind in ("benchmark", "ablation") if space and space.name == kind]
    results = gather([out])
    print_tables(console, results, ["summary", *papers])
    for kind in papers:
        if TABLES["summary"](results) and not TABLES[kind](results):
            console.print(f"No {kind} table: these are not the paper's AT settings and test BNs.")
    console.print(f"\nFiles: {out} (Ray's log: {out / LOG})")


def _out_folder(out: str | None, name: str) -> Path:
    if out is None:
        stem = f"{name}-{datetime.now():%Y%m%d-%H%M%S}"
        paths = (Path("runs", f"{stem}-{n}" if n > 1 else stem) for n in itertools.count(1))
        return next(path for path in paths if not path.exists())
    if "://" in out:
        raise InputError(f"--out is {out!r}, but must be a folder, not a URI")
    return Path(out).expanduser()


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
