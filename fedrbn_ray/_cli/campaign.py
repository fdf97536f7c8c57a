"""All trials of one command. A grid has them from the start, and a search adds them in waves."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from statistics import fmean
from typing import Any

from rich.console import Console

from fedrbn_ray import _plugins
from fedrbn_ray._cli.ray_session import RaySession
from fedrbn_ray._cli.reuse import Conditions, Source, Twin, find_twins, take_over
from fedrbn_ray._data.dataset import Dataset
from fedrbn_ray._data.listing import Listing
from fedrbn_ray._errors import InputError
from fedrbn_ray._federation.trials import Planner, without_too_large
from fedrbn_ray._records import LeftOut, Observer, Trial
from fedrbn_ray._reports.formats import print_table
from fedrbn_ray._reports.labels import macs_text
from fedrbn_ray._reports.progress import Progress
from fedrbn_ray._reports.run_folder import LOG, RunFolder
from fedrbn_ray._reports.summary import trial_table
from fedrbn_ray._runtime.sizing import Plan, make_plan
from fedrbn_ray._search.draws import Search
from fedrbn_ray._settings.resolve import Request
from fedrbn_ray._settings.schema import Settings
from fedrbn_ray._terminal import make_console
from fedrbn_ray._text import printable


def _reuse(twin: Twin, trial: Trial, folder: RunFolder, board: Observer, console: Console) -> None:
    try:
        reports = take_over(twin, trial, folder)
    except InputError as error:
        console.print(printable(f"Not reused, and so trained: {twin}: {error}"))
        return
    for report in reports:
        board.on_round(trial, report)


class Campaign:
    def __init__(self, request: Request, search: Search, listing: Listing) -> None:
        self._request, self._search, self.listing = request, search, listing
        self._asha = request.searching.early_stopping == "asha"
        self._left_out: list[LeftOut] = []
        self._sources = [Source(run) for run in dict.fromkeys(request.launch.reuse or ())]
        if self._sources and self._asha:
            raise InputError("--reuse cannot go with ASHA, which would not judge a reused trial")
        data = listing.domains, len(listing.classes), listing.labels
        if search.named:  # Now, since a bad end of an axis might be drawn only hours later.
            Planner(*data).plan(request.corners)
        self._planner = Planner(*data, search.named)
        self.trials = self._plan()
        self._plugins = _plugins.packed(
            name for s in request.corners for name in (s.method, s.model)
        )

    def about(self) -> dict[str, Any]:
        """For the manifest."""
        space = self._request.space
        return {
            "command": "tune" if space else "train",
            "space": space and space.name,
            "preset": self._request.launch.preset,
            "left_out": [each._asdict() for each in self._left_out],
            "search": self._search.record(),
            "code": {name: plugin.digest for name, plugin in self._plugins.items()},
        }

    def print_dry_run(self, plan: Plan) -> None:
        console = make_console()
        console.print(self._summary(self.trials, plan))
        print_table(console, trial_table(self.trials))
        if twins := self._twins(console, self.trials, plan, fingerprint=None):
            left = sum(trial.work for trial in self.trials if trial.name not in twins)
            console.print(
                f"If the pixels are the same, that leaves {macs_text(left)} MACs to train."
            )
        if missing := self.listing.missing():
            console.print(f"A real run would stop: {missing}")

    def run(
        self, session: RaySession, dataset: Dataset, fingerprint: str, folder: RunFolder
    ) -> None:
        console, waves = make_console(), self._waves(folder)
        if done := sum(map(folder.is_finished, self.trials)):
            console.print(f"Resuming: {done} of {len(self.trials)} trials are done")
        if folder.superseded:
            console.print(f"Extending: the tables so far are kept in {folder.superseded}/")
        if not (first := next(waves, None)):
            return
        console.print(self._summary(first, make_plan(session.launch, session.nodes, first)))
        with session.running(dataset, folder.path / LOG) as (terminal, images):
            # These import Ray, which reads its environment then.
            from fedrbn_ray._reports.tensorboard import TensorBoard
            from fedrbn_ray._runtime.driver import SweepContext
            from fedrbn_ray._runtime.early_stopping import EarlyStopping
            from fedrbn_ray._runtime.sweep import run_trials
            from fedrbn_ray._runtime.trackers import trackers

            store, board = folder.files.store, TensorBoard(folder.files)
            callbacks = trackers(session.launch.trackers, str(store).rpartition("/")[2])
            asha = EarlyStopping(self._request.corners) if self._asha else None
            for trials in chain([first], waves):
                if trials is not first:
                    terminal.print(f"Next wave: {len(trials)} trials{self._to_come()}")
                if asha:
                    asha.add(self.trials, folder.validations)
                plan = make_plan(session.launch, session.nodes, trials)
                twins = self._twins(terminal, trials, plan, fingerprint)
                for trial in (trial for trial in trials if trial.name in twins):
                    _reuse(twins[trial.name], trial, folder, board, terminal)
                context = SweepContext(
                    plan, images, fingerprint, store, folder.trial_folders, self._plugins
                )
                with Progress(terminal, trials, plan.concurrent_trials, folder.reached) as progress:
                    run_trials(trials, context, [folder, board, progress], asha, callbacks)

    def _twins(
        self, console: Console, trials: Sequence[Trial], plan: Plan, fingerprint: str | None
    ) -> dict[str, Twin]:
        device = "cuda" if plan.gpus_per_actor else "cpu"
        conditions = Conditions(self.listing, fingerprint, device)
        twins, lines = find_twins(self._sources, trials, self._planner, conditions)
        for line in lines:
            console.print(printable(line))
        return twins

    def _plan(self) -> list[Trial]:
        points, space = self._search.points, self._request.space
        if space and space.builtin:  # It must work with any data. In the user's, all is wanted.
            points, self._left_out = without_too_large(points)
        trials = self._planner.plan(points, [each.method for each in self._request.corners])
        return [replace(trial, extendable=False) for trial in trials] if self._asha else trials

    def _waves(self, folder: RunFolder) -> Iterator[list[Trial]]:
        """The next is drawn once the last has run."""

        def validation(points: list[Settings]) -> float:
            """The best of each seed's rounds. A trial that failed before any has 0."""
            scores = (folder.validations.get(t.name, {}) for t in self._planner.answering(points))
            return fmean(max(each.values(), default=0) for each in scores)

        tried = 0
        while True:
            if left := [trial for trial in self.trials[tried:] if not folder.is_finished(trial)]:
                yield left
            if not self._search.advance(validation):
                return
            tried, self.trials = len(self.trials), self._plan()
            folder.add(self.trials, self._search.record())

    def _to_come(self) -> str:
        return f", and {self._search.undrawn} draws to come" * bool(self._search.undrawn)

    def _summary(self, trials: Sequence[Trial], plan: Plan) -> str:
        def span(counts: set[int]) -> str:
            return f"{min(counts)} to {max(counts)}" if len(counts) > 1 else str(min(counts))

        users, at_users = span({t.users for t in trials}), span({t.at_users for t in trials})
        share = f" and {plan.gpus_per_actor:g} GPU" if plan.gpus_per_actor else ""
        listing = self.listing
        lines = [
            f"Data:   {', '.join(domain.name for domain in listing.domains)} ({listing.layout})",
            f"Users:  {users}, of whom {at_users} AT",
            f"Trials: {len(trials)}, {plan.concurrent_trials} at a time{self._to_come()}",
            f"Actors: {plan.actors} a trial, with {plan.cpus_per_actor:g} CPU{share} each",
            *(f"Left out: {each.cause}" for each in self._left_out),
            *(f"Note: {note}" for note in listing.notes),
        ]
        return "".join(f"{printable(line)}\n" for line in lines)
