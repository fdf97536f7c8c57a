"""Client actors, and the pool that deals a round's users out among them."""

import os
import platform
from collections.abc import Sequence
from typing import Any

import ray
import torch
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from fedrbn_ray._data.dataset import Dataset
from fedrbn_ray._federation.balance import balance
from fedrbn_ray._federation.client import Client
from fedrbn_ray._federation.messages import Broadcast, EvalTask, TrainTask, Update
from fedrbn_ray._records import Placement, Score
from fedrbn_ray._runtime.sizing import Plan


def _choose_device() -> torch.device:
    # Ray hides no GPU from an actor that holds none, and may advertise GPUs that CUDA cannot use.
    if not (ray.get_gpu_ids() and torch.cuda.is_available()):
        return torch.device("cpu")
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.backends.cudnn.allow_tf32 = False
    return torch.device("cuda")


class ClientActor(Client):
    def __init__(self, dataset: Dataset, threads: int) -> None:
        torch.set_num_threads(threads)
        super().__init__(dataset, _choose_device())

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
        return [update for updates in self._deal("train", broadcast, tasks) for update in updates]

    def evaluate(self, broadcast: Broadcast, tasks: Sequence[EvalTask]) -> dict[int, Score]:
        answers = self._deal("evaluate", broadcast, tasks)
        return {user: score for scores in answers for user, score in scores.items()}

    def close(self) -> None:
        for actor in self._actors:
            ray.kill(actor)

    def _deal(
        self, call: str, broadcast: Broadcast, tasks: Sequence[TrainTask] | Sequence[EvalTask]
    ) -> list[Any]:
        stored = ray.put(broadcast)  # Once, however many actors read it.
        groups = balance([task.cost for task in tasks], len(self._actors))
        return ray.get(
            [
                getattr(actor, call).remote(stored, [tasks[index] for index in group])
                for actor, group in zip(self._actors, groups, strict=True)
                if group
            ]
        )
