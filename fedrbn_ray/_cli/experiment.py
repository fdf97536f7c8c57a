"""The flow of `train` and `tune`: check everything, then start Ray, then print the table.

Imports are late where they cost seconds, so that `--help` and most mistakes answer at once.
"""

import itertools
import shlex
import sys
import tempfile
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedrbn_ray._errors import InputError, StorageError, require
from fedrbn_ray._records import MANIFEST
from fedrbn_ray._reports.manifest import parse_manifest
from fedrbn_ray._reports.run_folder import LOG, REPORT, REPORT_FILES, RunFolder, check_usable
from fedrbn_ray._settings.layers import ARGUMENTS
from fedrbn_ray._settings.resolve import Request
from fedrbn_ray._settings.spaces import Space
from fedrbn_ray._storage.lock import sole_writer
from fedrbn_ray._storage.store import Folder, Store, open_store
from fedrbn_ray._text import printable

if TYPE_CHECKING:
    from fedrbn_ray._cli.campaign import Campaign


def run_experiment(request: Request, dry_run: bool, resume: bool) -> tuple[str, bool]:
    """Returns where the run is, and whether every trial finished."""
    from fedrbn_ray._search.draws import Search, check_search

    launch, space, first = request.launch, request.space, request.corners[0]
    if resume and launch.out is None:
        raise InputError("--resume needs --out, the run to continue")
    out = launch.out or _new_folder(space.name if space else "train")
    store = open_store(out)
    check_usable(store, resume)
    if not space and first.at_domains == "each":
        raise InputError("at_domains 'each' makes a trial for each domain, so it needs tune")
    check_search(request)
    for tracker in launch.trackers:
        require(tracker, f"--track {tracker}", extra=tracker)
    stored = store.read(MANIFEST) if resume else None
    search = Search(request, parse_manifest(stored, store).get("search") if stored else None)

    from fedrbn_ray._data.loading import list_data, load_images

    listing = list_data(first.data)
    for pool_images in {settings.pool_images for settings in request.corners}:
        listing.check_first(pool_images)

    from fedrbn_ray._cli.campaign import Campaign
    from fedrbn_ray._cli.ray_session import RaySession
    from fedrbn_ray._reports.provenance import provenance
    from fedrbn_ray._runtime.sizing import make_plan

    campaign = Campaign(request, search, listing)
    with ExitStack() as stack:
        session = RaySession(launch, stack)
        plan = make_plan(session.launch, session.nodes, campaign.trials)
        if dry_run:
            campaign.print_dry_run(plan)
            return out, True

        dataset = load_images(listing, first.image_size)
        campaign.listing = replace(listing, notes=[*listing.notes, *dataset.overlap_notes()])
        hardware = {"nodes": [node._asdict() for node in session.nodes], **asdict(plan)}
        about = campaign.about() | provenance(campaign.listing, dataset, hardware)
        folder = _claim(store, campaign, about, resume, stack)
        shown = (out if isinstance(store, Folder) else str(store)).rstrip("/")
        finished = False
        try:
            campaign.run(session, dataset, about["data"]["fingerprint"], folder)
            finished = folder.finished
        finally:
            if not finished:
                print("To go on:", printable(_resume_command(request, out, resume)))
            _print_results(folder.path, shown, space)
            with suppress(StorageError):
                folder.files.upload(LOG)
        if space:  # Not after Ctrl-C, which should end the command at once.
            from fedrbn_ray._reports.cells import gather
            from fedrbn_ray._reports.report import write_report

            write_report(gather([folder.path]))
            folder.files.upload(REPORT, REPORT_FILES)
            print(printable(f"Report: {shown}/{REPORT}"))
    return out, finished


def _claim(
    store: Store, campaign: "Campaign", about: dict[str, Any], resume: bool, stack: ExitStack
) -> RunFolder:
    try:
        stack.enter_context(sole_writer(store))
        if isinstance(store, Folder):
            return RunFolder(store.path, campaign.trials, about, resume)
        copy = Path(stack.enter_context(tempfile.TemporaryDirectory()), "run")
        return RunFolder(copy, campaign.trials, about, resume, remote=store)
    except StorageError as error:  # Nothing has run yet, and another --out would mend it.
        raise InputError(str(error)) from None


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
    console.print(f"\nFiles: {shown} (Ray's log: {shown}/{LOG})")


def _resume_command(request: Request, out: str, resume: bool) -> str:
    if request.source == ARGUMENTS:
        return f"the same call, with out={out!r} and resume=True"
    command, flags = "tune" if request.space else "train", sys.argv[1:]
    if flags[:1] == [command]:  # Started as `fedrbn train`.
        flags = flags[1:]
    more = ["--out", out] * (request.launch.out is None) + ["--resume"] * (not resume)
    return shlex.join([sys.executable, "-m", f"fedrbn_ray.{command}", *flags, *more])


def _new_folder(name: str) -> str:
    stem = f"{name}-{datetime.now():%Y%m%d-%H%M%S}"
    paths = (Path("runs", f"{stem}-{n}" if n > 1 else stem) for n in itertools.count(1))
    return str(next(path for path in paths if not path.exists()))
