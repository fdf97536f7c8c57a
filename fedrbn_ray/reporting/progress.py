"""One progress display on a terminal, and plain lines anywhere else."""

import time
from collections.abc import Mapping, Sequence
from typing import Self

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from fedrbn_ray.federated.reports import FinalReport, RoundReport
from fedrbn_ray.runs.records import Observer, Placement, Trial
from fedrbn_ray.utils.terminal import SECONDS_BETWEEN_LINES, is_interactive

_TRIALS_SHOWN = 8


def _clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"


class Progress(Observer):
    def __init__(
        self, console: Console, trials: Sequence[Trial], at_once: int, reached: Mapping[str, int]
    ) -> None:
        self._console = console
        self._trials = trials
        self._at_once = at_once
        self._rounds = dict(reached)  # At first, those from before this command.
        self._ended: set[str] = set()
        self._started = time.monotonic()
        self._last_report: dict[str, float] = {}  # Of the trials that have started.
        self._busy_seconds = 0.0
        self._work_done = 0  # By this command: a trial may continue from a checkpoint.
        self._last_line = -float("inf")
        self._interactive = is_interactive(console)
        self._live = Live(
            console=console, get_renderable=self._render, refresh_per_second=1, transient=True
        )

    def __enter__(self) -> Self:
        if self._interactive:
            self._live.start(refresh=True)
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def on_start(self, trial: Trial) -> None:
        first = not self._last_report
        self._last_report[trial.name] = time.monotonic()
        if first and not self._interactive:
            self._console.print(self._status())

    def on_round(self, trial: Trial, report: RoundReport) -> None:
        now = time.monotonic()
        self._busy_seconds += now - self._last_report[trial.name]
        self._last_report[trial.name] = now
        self._rounds[trial.name] = report.round
        self._work_done += trial.macs
        if not self._interactive and now - self._last_line >= SECONDS_BETWEEN_LINES:
            self._last_line = now
            self._console.print(self._status())

    def on_finish(self, trial: Trial, report: FinalReport, actors: list[Placement]) -> None:
        scores = []
        for bn, tested in report.tests.items():
            which = f" ({bn})" if len(report.tests) > 1 else ""
            worst = f", worst {tested.others['worst_ra']:.1f}" if tested.others else ""
            scores.append(f"RA {tested.test.ra:.1f}{worst}, SA {tested.test.sa:.1f}{which}")
        self._end(trial, "; ".join(scores))

    def on_notice(self, trial: Trial, notice: str) -> None:
        self._console.print(f"[{self._elapsed()}] {trial.name}: {notice}")

    def on_stop(self, trial: Trial, round_: int) -> None:
        self._end(trial, f"stopped early, after round {round_}")

    def on_failure(self, trial: Trial, cause: str, traceback: str = "") -> None:
        self._end(trial, f"failed: {cause}\n{traceback}".rstrip())

    def _end(self, trial: Trial, outcome: str) -> None:
        self._ended.add(trial.name)
        self.on_notice(trial, outcome)

    def _elapsed(self) -> str:
        return _clock(time.monotonic() - self._started)

    def _status(self) -> str:
        if not self._last_report:
            return f"[{self._elapsed()}] waiting for the actors"
        rounds = total = 0
        work_left = []
        for trial in self._trials:
            done = self._rounds.get(trial.name, 0)
            left = 0 if trial.name in self._ended else trial.settings.rounds - done
            rounds, total = rounds + done, total + done + left
            work_left.append(left * trial.macs)
        ended = f"{len(self._ended)}/{len(self._trials)} trials done"
        status = f"[{self._elapsed()}] round {rounds}/{total}, {ended}"
        if not self._work_done:
            return status
        pace = self._busy_seconds / self._work_done
        seconds = max(sum(work_left) / self._at_once, *work_left) * pace
        return f"{status}, about {_clock(seconds)} left"

    def _render(self) -> Group:
        bars = Table.grid(Column(overflow="fold"), "", Column(no_wrap=True), padding=(0, 2))
        started = (trial for trial in self._trials if trial.name in self._last_report)
        running = [trial for trial in started if trial.name not in self._ended]
        for trial in running[:_TRIALS_SHOWN]:
            done, rounds = self._rounds.get(trial.name, 0), trial.settings.rounds
            name = Text(trial.name, overflow="fold", no_wrap=False)
            bars.add_row(name, ProgressBar(rounds, done, width=24), f"{done}/{rounds}")
        return Group(Text(self._status()), bars)
