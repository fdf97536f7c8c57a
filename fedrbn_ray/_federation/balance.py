"""Dividing work among actors so that they finish together."""

import heapq
from collections.abc import Sequence


def balance(costs: Sequence[float], actors: int) -> list[list[int]]:
    """Each actor's indices into `costs`: dearest first, each to whoever has least so far."""
    groups: list[list[int]] = [[] for _ in range(actors)]
    loads = [(0.0, actor) for actor in range(actors)]
    for index in sorted(range(len(costs)), key=lambda i: -costs[i]):
        load, actor = loads[0]
        groups[actor].append(index)
        heapq.heapreplace(loads, (load + costs[index], actor))
    return groups


def longest(costs: Sequence[float], actors: int) -> float:
    """The load of the busiest actor."""
    return max(sum(costs[index] for index in group) for group in balance(costs, actors))
