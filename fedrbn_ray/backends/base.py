"""What an experiment asks of a back end."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TypeVar

from rich.console import Console

from fedrbn_ray.backends.failures import TrialError
from fedrbn_ray.backends.sizing import Needs, Node, Sizing
from fedrbn_ray.datasets.dataset import Dataset
from fedrbn_ray.federated.messages import Executor
from fedrbn_ray.runs.records import Observer, Trial
from fedrbn_ray.runs.writer import RunWriter
from fedrbn_ray.utils.text import printable

T = TypeVar("T")


class Backend(ABC):
    nodes: list[Node]
    console: Console
    first_error: Exception | None = None  # Of a trial in this process, for a debugger.

    def await_room(self) -> None:
        """Until a cluster has a node that can hold an actor, and so shows what kind it has."""
        return

    def tell_of_nodes(self, trials: Sequence[Trial]) -> None:
        return

    @abstractmethod
    def size_trials(self, trials: Sequence[Trial]) -> Sizing: ...

    @abstractmethod
    def size_attacks(self, needs: Needs) -> Sizing: ...

    @abstractmethod
    def running(self, dataset: Dataset, log: Path) -> AbstractContextManager[None]:
        """Those below work only inside it."""

    @abstractmethod
    def run_trials(
        self, trials: list[Trial], sizing: Sizing, folder: RunWriter, observers: list[Observer]
    ) -> None: ...

    @abstractmethod
    def clients(
        self, sizing: Sizing, models: Sequence[str], needs: Needs | None = None
    ) -> AbstractContextManager[Executor]:
        """For attacks on these models. With their `needs`, they grow with a cluster."""

    def say(self, line: str) -> None:
        self.console.print(printable(line))

    def on_every_node(self, call: Callable[[], T]) -> Iterator[tuple[str, T | TrialError]]:
        """Each node's name, and what the call gives there with all of its GPUs."""
        yield "this machine", call()
