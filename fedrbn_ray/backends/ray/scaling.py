"""Following a joined cluster's nodes: using those that come, and asking an autoscaler for more."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from fedrbn_ray.backends.ray.nodes import live_nodes
from fedrbn_ray.backends.ray.quota import Quota, placeholder
from fedrbn_ray.backends.sizing import Needs, Node, Sizing, resized
from fedrbn_ray.config.launch import Launch

SECONDS_FOR_NODES = 600
_MOST_ASKED_AT_ONCE = 1000
_SECONDS_TO_SETTLE = 3


class Scaler:
    """It asks with tasks that only a new node may run. They keep no trial waiting, and unlike
    `request_resources` they end with the command and leave other jobs' requests alone."""

    def __init__(
        self,
        launch: Launch,
        sizing: Sizing,
        needs: Needs,
        known: Sequence[Node],
        say: Callable[[str], None],
    ) -> None:
        self._launch, self._needs, self._say = launch, needs, say
        self.sizing = self._now = sizing  # Its actors are the fewest that a trial has.
        self._gpu_memory = min((node.gpu_memory for node in known if node.gpu_memory), default=0)
        self._workers = sum(node.cpus > 0 for node in known)
        self._asking: list[ray.ObjectRef[None]] = []
        self._asked: object = None
        self._due = self._settled = 0.0
        self._quota: Any = None

    def quota(self) -> Any:
        """From which drivers read how many actors their trial may have."""
        if not self._quota:
            here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), False)
            options = {"num_cpus": 0, "max_restarts": -1, "max_task_retries": -1}
            self._quota = ray.remote(Quota).options(scheduling_strategy=here, **options).remote()
        return self._quota

    def update(self, trials: int) -> Sizing:
        """What so many trials may use now. It should be called every second or so."""
        if time.monotonic() < self._due:
            return self._now
        self._due = time.monotonic() + 1
        ids = [node["NodeID"] for node in ray.nodes() if node["Alive"]]
        nodes = [node._replace(gpu_memory=self._gpu_memory) for node in live_nodes()]
        if self._workers != (workers := sum(node.cpus > 0 for node in nodes)):
            self._say(f"The cluster now has {workers} node(s) with CPUs, and had {self._workers}")
            self._workers = workers
        now, missing = resized(self._launch, self.sizing, self._needs, nodes, trials)
        if self._asked != (asked := (set(ids), min(missing, _MOST_ASKED_AT_ONCE))):
            if self._asking:  # They hold a new node for a moment, so a trial would ask for another.
                self._settled = time.monotonic() + _SECONDS_TO_SETTLE
            self._withdraw()
            task = ray.remote(placeholder).options(
                num_cpus=self.sizing.cpus_per_actor,
                num_gpus=self.sizing.gpus_per_actor,
                label_selector={"ray.io/node-id": f"!in({','.join(ids)})"},
                max_retries=0,
            )
            self._asked, self._asking = asked, [task.remote() for _ in range(asked[1])]
        if time.monotonic() >= self._settled:
            self._now = now
        if self._quota:
            self._quota.set.remote(self._now.actors)
        return self._now

    def close(self) -> None:
        self._withdraw()
        if self._quota:
            ray.kill(self._quota)

    def _withdraw(self) -> None:
        while self._asking:
            ray.cancel(self._asking.pop())
