"""Ray for one command: the cluster that it joins, or a local one that starts only if needed."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console

from fedrbn_ray._cli.capture import output_to
from fedrbn_ray._cli.exit_status import stop_on_sigterm
from fedrbn_ray._data.dataset import Dataset
from fedrbn_ray._runtime.cluster import job_address, join, start_local
from fedrbn_ray._runtime.sizing import local_node
from fedrbn_ray._settings.schema import Launch
from fedrbn_ray._terminal import make_console

if TYPE_CHECKING:
    import ray


class RaySession:
    def __init__(self, launch: Launch, stack: ExitStack) -> None:
        address = launch.address or job_address()
        self.launch = launch.model_copy(update={"address": address})
        self.nodes = stack.enter_context(join(address)) if address else [local_node()]
        stop_on_sigterm()

    @contextmanager
    def running(
        self, dataset: Dataset, log: Path
    ) -> Iterator[tuple[Console, "ray.ObjectRef[Dataset]"]]:
        """Yields the terminal, as all else that is printed goes to `log`, and the shared images."""
        with ExitStack() as stack:
            terminal = make_console(file=stack.enter_context(output_to(log)))
            terminal.print("Starting Ray and the actors")
            if not self.launch.address:
                stack.enter_context(start_local(self.nodes[0]))
                stop_on_sigterm()
            from fedrbn_ray._runtime.pool import share

            yield terminal, share(dataset.portable() if self.launch.address else dataset)
