"""Keeping a run's report true: it goes before a result changes, and is made again at the end."""

from collections.abc import Callable

from fedrbn_ray.runs.layout import REPORT, REPORT_FILES, REPORT_OPTIONS
from fedrbn_ray.runs.records import Finished, Observer, Placement, Trial
from fedrbn_ray.runs.store import Store
from fedrbn_ray.utils.errors import InputError


class ReportKeeper(Observer):
    """Imports the report's code only when it is needed, since Matplotlib is slow to load."""

    def __init__(self, out: str, store: Store) -> None:
        self._out, self._store, self._removed = out, store, False

    def on_finish(self, trial: Trial, report: Finished, actors: list[Placement]) -> None:
        self.remove()

    def remove(self) -> None:
        if not self._removed and {REPORT, REPORT_FILES, REPORT_OPTIONS} & set(self._store.names()):
            from fedrbn_ray.reporting.report import remove_report

            remove_report(self._store)
        self._removed = True

    def rebuild(self, always: bool, say: Callable[[str], None]) -> bool:
        """Makes the report with its last options, if the run had one. Returns whether it did."""
        if not (always or REPORT_FILES in self._store.names()):
            return False
        from fedrbn_ray.reporting.report import gather_as_before, write_report

        is_first = self._store.read(REPORT_OPTIONS) is None
        try:
            warnings = write_report(gather_as_before(self._out, self._store))
        except InputError as error:
            if is_first:
                raise
            say(f"Warning: the report cannot be made as before, so run `fedrbn report`: {error}")
            return False
        for warning in warnings:
            say(f"Warning: {warning}")
        return True
