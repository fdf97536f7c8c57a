"""Dual BN: one scale and shift, and two sets of running statistics."""

from typing import Literal

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

Statistics = Literal["clean", "adv"]
STATISTICS = (".clean_mean", ".clean_var", ".adv_mean", ".adv_var")  # How their names end.


class DualBN:
    """Converts a BatchNorm layer in place, and switches it between BN_c and BN_a.

    The layer stays in the network, so a subclass keeps its own `forward` (a fused activation,
    say) and a layer that is used twice stays one layer. With `dual` off, BN_a is BN_c.
    """

    def __init__(self, layer: _BatchNorm, dual: bool) -> None:
        self.layer, self._dual = layer, dual
        mean, var = layer.running_mean, layer.running_var
        assert mean is not None and var is not None
        for statistics in ("clean", "adv") if dual else ("clean",):
            layer.register_buffer(f"{statistics}_mean", mean.clone())
            layer.register_buffer(f"{statistics}_var", var.clone())
        # From here on these are plain attributes, and no part of the network's state.
        del layer.running_mean, layer.running_var
        if layer.momentum is not None:  # Only a cumulative average reads the count.
            del layer.num_batches_tracked
            layer.num_batches_tracked = torch.tensor(0)
        self.use("clean")

    def use(self, statistics: Statistics) -> None:
        name = statistics if self._dual else "clean"
        buffers = self.layer._buffers
        # Around `Module.__setattr__`, which is slow for what every pass does.
        vars(self.layer).update(
            running_mean=buffers[f"{name}_mean"], running_var=buffers[f"{name}_var"]
        )


def bn_layers(module: nn.Module) -> dict[str, _BatchNorm]:
    return {name: m for name, m in module.named_modules() if isinstance(m, _BatchNorm)}


def without_moving_average(module: nn.Module) -> dict[str, _BatchNorm]:
    layers = bn_layers(module).items()
    return {name: bn for name, bn in layers if bn.running_mean is None or bn.momentum is None}


def give_moving_averages(module: nn.Module) -> None:
    """Dual BN needs running statistics, and has no count of batches for each set."""
    for layer in without_moving_average(module).values():
        if layer.running_mean is None:
            layer.running_mean = torch.zeros(layer.num_features)
            layer.running_var = torch.ones(layer.num_features)
            layer.track_running_stats = True
        if layer.momentum is None:
            layer.momentum = 0.1
