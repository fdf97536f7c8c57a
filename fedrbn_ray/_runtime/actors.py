"""Client actors, and the pool that deals a round's users out among them."""

import os
import platform
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

import ray
import torch
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from fedrbn_ray._data.dataset import Dataset
from fedrbn_ray._federation.balance import portions
from fedrbn_ray._federation.client import Client, Shift
from fedrbn_ray._federation.messages import Broadcast, EvalTask, TrainTask, Update
from fedrbn_ray._records import Placement, Score
from fedrbn_ray._runtime.allocator import keep_freed_memory
from fedrbn_ray._runtime.sizing import Plan


def _choose_device() -> torch.device:
    # Ray hides no GPU from an actor that holds none, and may advertise GPUs that CUDA cannot use.
    if not (ray.get_gpu_ids() and torch.cuda.is_available()):
        return torch.device("cpu")
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True, warn_only=True)
    return torch.device("cuda")


class ClientActor(Client):
    def __init__(self, dataset: Dataset, threads: int) -> None:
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


class ActorPool:
    """One client actor in each bundle of the calling trial's placement group."""

    def __init__(self, plan: Plan, dataset: "ray.ObjectRef[Dataset]") -> None:
        group = ray.util.get_current_placement_group()
        assert group is not None
        actor_class = ray.remote(ClientActor)
        self._actors: list[Any] = [
            actor_class.options(
                num_cpus=plan.cpus_per_actor,
                num_gpus=plan.gpus_per_actor,
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, bundle),
            ).remote(dataset, plan.threads)
            for bundle in range(plan.actors)
        ]

    def placements(self) -> list[Placement]:
        placements: list[Placement] = ray.get([actor.placement.remote() for actor in self._actors])
        if len({placement.device for placement in placements}) > 1:
            raise RuntimeError(
                "CUDA works for only some of the client actors, so the result would depend on "
                "where each user ran; mend those nodes, or pass --gpus-per-actor 0"
            )
        return placements

    def train(self, broadcast: Broadcast, tasks: Sequence[TrainTask]) -> list[Update]:
        # An actor hands in its sum as soon as no work is left, while the others still train.
        updates = [actor.end_shift.remote() for actor, _ in self._deal("work", broadcast, tasks)]
        # A user's arrays are views, and would keep all of an update in the object store.
        return [
            replace(update, local=deepcopy(update.local), kept=deepcopy(update.kept))
            for update in ray.get(updates)
        ]

    def evaluate(self, broadcast: Broadcast, tasks: Sequence[EvalTask]) -> dict[int, Score]:
        done = self._deal("evaluate", broadcast, tasks)
        return {k: score for _, answers in done for part in answers for k, score in part.items()}

    def close(self) -> None:
        for actor in self._actors:
            ray.kill(actor)

    def _deal(
        self, call: str, broadcast: Broadcast, tasks: Sequence[TrainTask] | Sequence[EvalTask]
    ) -> Iterator[tuple[Any, list[Any]]]:
        """Yields each actor that took part, with its answers, once nothing is left for it."""
        stored = ray.put(broadcast)  # Once, however many actors read it.
        queue = deque(portions([task.cost for task in tasks], len(self._actors)))
        running: dict[ray.ObjectRef[Any], tuple[Any, list[Any]]] = {}

        def give(actor: Any, answers: list[Any]) -> None:
            portion = [tasks[index] for index in queue.popleft()]
            running[getattr(actor, call).remote(stored, portion)] = actor, answers

        for actor in self._actors[: len(queue)]:
            give(actor, [])
        while running:
            (done,), _ = ray.wait(list(running))
            actor, answers = running.pop(done)
            answers.append(ray.get(done))
            if queue:
                give(actor, answers)
            else:
                yield actor, answers
