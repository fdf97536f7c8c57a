"""Dual BN: one scale and shift, and two sets of running statistics."""

from typing import Literal

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

Statistics = Literal["clean", "adv"]


class DualBN:
    """Converts a BatchNorm layer in place, and switches it between BN_c and BN_a.

    The layer stays in the network, so a subclass keeps its own `forward` (a fused activation,
    say) and a layer that is used twice stays one layer. With `dual` off, BN_a is BN_c.
    """

    def __init__(self, layer: _BatchNorm, dual: bool) -> None:
        self._layer = layer
        self._dual = dual
        mean, var = layer.running_mean, layer.running_var
        if mean is None or var is None:
            mean, var = torch.zeros(layer.num_features), torch.ones(layer.num_features)
        for statistics in ("clean", "adv") if dual else ("clean",):
            layer.register_buffer(f"{statistics}_mean", mean.clone())
            layer.register_buffer(f"{statistics}_var", var.clone())
        # From here on these are plain attributes, and no part of the network's state.
        del layer.running_mean, layer.running_var, layer.num_batches_tracked
        layer.num_batches_tracked = torch.tensor(0)
        layer.track_running_stats = True
        if layer.momentum is None:  # A cumulative average would need a count per user and set.
            layer.momentum = 0.1
        self.use("clean", update=False)

    def use(self, statistics: Statistics, update: bool) -> None:
        """With `update`, normalise by the batch and move `statistics`; else normalise by them."""
        name = statistics if self._dual else "clean"
        self._layer.running_mean = getattr(self._layer, f"{name}_mean")
        self._layer.running_var = getattr(self._layer, f"{name}_var")
        self._layer.training = update


def bn_layers(module: nn.Module) -> dict[str, _BatchNorm]:
    return {name: m for name, m in module.named_modules() if isinstance(m, _BatchNorm)}
