"""What an experiment asks of a back end, and the choice of one."""

import platform
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import TypeVar

from rich.console import Console

from fedrbn_ray.backends.failures import TrialError
from fedrbn_ray.backends.sizing import Needs, Node, Sizing
from fedrbn_ray.config.launch import Launch
from fedrbn_ray.config.schema import Settings
from fedrbn_ray.datasets.dataset import Dataset
from fedrbn_ray.federated.messages import Clients
from fedrbn_ray.runs.records import Observer, Trial
from fedrbn_ray.runs.writer import RunWriter
from fedrbn_ray.utils.errors import InputError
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
    ) -> AbstractContextManager[Clients]:
        """For attacks on these models. With their `needs`, they grow with a cluster."""

    def say(self, line: str) -> None:
        self.console.print(printable(line))

    def on_every_node(self, call: Callable[[], T]) -> Iterator[tuple[str, T | TrialError]]:
        """Each node's name, and what the call gives there with all of its GPUs."""
        yield "this machine", call()


def open_backend(launch: Launch, stack: ExitStack, judged: Sequence[Settings] = ()) -> Backend:
    """ASHA stops trials if there are `judged` settings, which are the space's extremes."""
    if platform.system() not in ("Linux", "Darwin"):
        raise InputError(
            f"training and attacks need Linux or macOS, and this is {platform.system()}; on "
            "Windows, use WSL. Reading runs and making reports need neither"
        )
    if launch.actors and launch.max_actors and launch.actors > launch.max_actors:
        raise InputError(f"--actors is {launch.actors}, but --max-actors only {launch.max_actors}")
    if launch.backend == "local":
        from fedrbn_ray.backends.local import LocalBackend

        return LocalBackend(launch, asha=bool(judged))
    from fedrbn_ray.backends.ray.backend import RayBackend  # The local one never imports Ray.

    return RayBackend(launch, stack, judged)
