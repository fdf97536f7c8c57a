"""A client actor: a client in a process of its own, on the device that Ray gave it."""

import os
import platform
from collections.abc import Hashable, Mapping, Sequence

import ray
import torch

from fedrbn_ray._data.dataset import Dataset
from fedrbn_ray._federation.client import Client, Shift
from fedrbn_ray._federation.messages import Broadcast, TrainTask, Update
from fedrbn_ray._plugins import Plugin, install
from fedrbn_ray._records import Placement
from fedrbn_ray._runtime.allocator import keep_freed_memory


def _choose_device() -> torch.device:
    # Ray hides no GPU from an actor that holds none, and may advertise GPUs that CUDA cannot use.
    if not (ray.get_gpu_ids() and torch.cuda.is_available()):
        return torch.device("cpu")
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True, warn_only=True)
    return torch.device("cuda")


class ClientActor(Client):
    def __init__(self, dataset: Dataset, threads: int, plugins: Mapping[str, Plugin]) -> None:
        install(plugins)
        torch.set_num_threads(threads)
        keep_freed_memory()
        super().__init__(dataset, _choose_device())
        self._shift: tuple[Hashable, Shift] | None = None

    def work(self, broadcast: Broadcast, tasks: Sequence[TrainTask]) -> None:
        key = broadcast.recipe.id, broadcast.round
        if self._shift is None or self._shift[0] != key:  # A failed trial leaves its shift open.
            self._shift = key, self.begin(broadcast)
        self._shift[1].train(tasks)

    def end_shift(self) -> Update:
        assert self._shift is not None
        (_, shift), self._shift = self._shift, None
        return shift.update()

    def placement(self) -> Placement:
        context = ray.get_runtime_context()
        held = context.get_assigned_resources()
        cuda = self._device.type == "cuda"
        # The instruction set picks the kernels, and so the last bits of a result.
        cpu = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
        return Placement(
            node=context.get_node_id(),
            pid=os.getpid(),
            cpus=held.get("CPU", 0),
            gpus=held.get("GPU", 0),
            gpu_ids=[str(gpu) for gpu in ray.get_gpu_ids()],
            device=self._device.type,
            device_name=torch.cuda.get_device_name() if cuda else cpu,
            threads=torch.get_num_threads(),
        )
