"""The console, and a progress bar for any long piece of work."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich import progress
from rich.console import Console
from rich.text import Text

from fedrbn_ray.utils.text import printable

SECONDS_BETWEEN_LINES = 15


class _Console(Console):
    def render_str(self, text: str, **options: Any) -> Text:
        text = "\n".join(map(printable, text.split("\n")))
        text = text.encode(self.encoding, "replace").decode(self.encoding)
        return super().render_str(text, **options)


def make_console(**options: Any) -> Console:
    """Names from the user's data are text, never markup, and a path stays on one line."""
    return _Console(
        force_jupyter=False, markup=False, highlight=False, emoji=False, soft_wrap=True, **options
    )


def is_interactive(console: Console) -> bool:
    return console.is_terminal and not console.is_dumb_terminal


@contextmanager
def progress_bar(title: str, total: int | None, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Yields the function that advances it. Anywhere but on a terminal it is plain lines."""
    console = make_console()
    if is_interactive(console):
        text = progress.TextColumn("{task.description}", markup=False)
        filled, share = progress.BarColumn(), progress.TaskProgressColumn()
        columns = text, filled, share, progress.TimeRemainingColumn()
        with progress.Progress(*columns, console=console, transient=True) as bar:
            task = bar.add_task(title, total=total, completed=done)
            yield lambda amount: bar.advance(task, amount)
        return

    last_line = -float("inf")

    def advance(amount: int) -> None:
        nonlocal done, last_line
        done += amount
        if time.monotonic() - last_line >= SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            console.print(f"{title}: {done:,}" + (f" of {total:,}" if total else ""))

    advance(0)
    yield advance
