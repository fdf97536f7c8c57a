"""Running one call on every node of the cluster."""

from collections.abc import Callable, Iterator

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from fedrbn_ray.backends.base import T
from fedrbn_ray.backends.failures import TrialError
from fedrbn_ray.backends.ray.faults import explain_remote

_SECONDS = 180


def on_every_node(call: Callable[[], T]) -> Iterator[tuple[str, T | TrialError]]:
    """A node without CPUs, as a head often is, gets no actors and so no call."""
    task = ray.remote(max_calls=1)(lambda: call())  # Its process ends, and frees its GPUs.
    calls = {
        f"node {node['NodeManagerAddress']} ({node['NodeID'][:6]})": task.options(
            num_cpus=0,
            num_gpus=node["Resources"].get("GPU", 0),
            scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False),
        ).remote()
        for node in ray.nodes()
        if node["Alive"] and node["Resources"].get("CPU")
    }
    done, _ = ray.wait(list(calls.values()), num_returns=len(calls), timeout=_SECONDS)
    for name, answer in calls.items():
        if answer not in done:
            ray.cancel(answer, force=True)
            yield name, TrialError(f"no answer within {_SECONDS} seconds; are its GPUs in use?")
            continue
        try:
            yield name, ray.get(answer)
        except ray.exceptions.RayError as error:
            yield name, explain_remote(error)
