"""Dividing work among actors so that they finish together."""

import heapq
from collections.abc import Sequence


def chunks(costs: Sequence[float], actors: int) -> list[list[int]]:
    """Indices into `costs`, in the chunks that free actors take in turn.

    The most expensive come first, in ever smaller chunks. So calls are few, and the
    actors finish together even if some are slower than others.
    """
    order = sorted(range(len(costs)), key=lambda index: -costs[index])
    if actors == 1:
        return [order]
    assigned: list[list[int]] = []
    left, room = sum(costs), -1.0
    for index in order:
        if costs[index] > room:
            assigned.append([])
            room = left / (2 * actors)
        assigned[-1].append(index)
        left, room = left - costs[index], room - costs[index]
    return assigned


def longest(costs: Sequence[float], actors: int) -> float:
    """The load of the busiest actor, if each takes the most expensive that is left."""
    loads = [0.0] * actors
    for cost in sorted(costs, reverse=True):
        heapq.heapreplace(loads, loads[0] + cost)
    return max(loads)
