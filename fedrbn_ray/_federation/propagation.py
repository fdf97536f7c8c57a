"""Robustness propagation: an ST user's BN_a is a mixture of the AT users' BN_a."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fedrbn_ray._models.network import Arrays


def _stack(states: Sequence[Arrays], name: str) -> Tensor:
    return torch.tensor(np.stack([state[name] for state in states]), dtype=torch.float64)


def _directions(states: Sequence[Arrays], name: str) -> Tensor:
    vectors = _stack(states, name)
    norms: Tensor = torch.linalg.vector_norm(vectors, dim=1, keepdim=True)
    return vectors / norms.where(norms > 0, 1)  # The cosine of a zero vector is 0.


def similarity(
    targets: Sequence[Arrays], sources: Sequence[Arrays], layers: Sequence[str]
) -> Tensor:
    """sim(k, j): the mean cosine between two users' clean means, and clean variances."""
    names = [f"{layer}.clean_{moment}" for layer in layers for moment in ("mean", "var")]
    total = torch.zeros(len(targets), len(sources), dtype=torch.float64)
    for name in names:
        total += _directions(targets, name) @ _directions(sources, name).T
    return total / len(names)


def mixing_weights(
    targets: Sequence[Arrays],
    sources: Sequence[Arrays],
    layers: Sequence[str],
    temperature: float | None,
) -> Tensor:
    """α, with a row for each target. Without a temperature it is uniform."""
    if temperature is None:
        return torch.full((len(targets), len(sources)), 1 / len(sources), dtype=torch.float64)
    sim = similarity(targets, sources, layers)
    # Shifted before the division, which a tiny temperature would overflow.
    return ((sim - sim.amax(dim=1, keepdim=True)) / temperature).softmax(dim=1)


def propagate(
    targets: Sequence[Arrays],
    sources: Sequence[Arrays],
    layers: Sequence[str],
    temperature: float | None,
) -> list[Arrays]:
    """The targets with their new BN_a."""
    alpha = mixing_weights(targets, sources, layers, temperature)
    received = [dict(target) for target in targets]
    for name in (f"{layer}.adv_{moment}" for layer in layers for moment in ("mean", "var")):
        mixtures = (alpha @ _stack(sources, name)).numpy()
        for state, mixture in zip(received, mixtures, strict=True):
            state[name] = mixture.astype(state[name].dtype)
    return received
