"""Dividing work among actors so that they finish together."""

import heapq
from collections.abc import Sequence


def portions(costs: Sequence[float], actors: int) -> list[list[int]]:
    """Indices into `costs`, in the portions that free actors take in turn.

    The dearest come first, and portions shrink as the work runs out. So calls are few, and the
    actors finish together even if some are slower than others.
    """
    order = sorted(range(len(costs)), key=lambda index: -costs[index])
    if actors == 1:
        return [order]
    dealt: list[list[int]] = []
    left, room = sum(costs), -1.0
    for index in order:
        if costs[index] > room:
            dealt.append([])
            room = left / (2 * actors)
        dealt[-1].append(index)
        left, room = left - costs[index], room - costs[index]
    return dealt


def longest(costs: Sequence[float], actors: int) -> float:
    """The load of the busiest actor, if each takes the dearest that is left."""
    loads = [0.0] * actors
    for cost in sorted(costs, reverse=True):
        heapq.heapreplace(loads, loads[0] + cost)
    return max(loads)
