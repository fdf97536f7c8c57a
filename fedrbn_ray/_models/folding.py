"""Folding fixed BN into the convolution before it, which spares an attack a fifth of its time."""

from collections.abc import Callable
from functools import partial
from typing import TypeGuard, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d
from torch.nn.utils.fusion import fuse_conv_bn_weights

Layer = Callable[[Tensor], Tensor]
_Kind = TypeVar("_Kind", bound=nn.Module)


def _plain(module: object, kind: type[_Kind]) -> TypeGuard[_Kind]:
    """A subclass or a hook may compute anything, so neither is folded."""
    return (
        isinstance(module, nn.Module)
        and type(module) is kind
        and not (module._forward_hooks or module._forward_pre_hooks)
    )


@torch.no_grad()
def folded_layers(module: nn.Module) -> list[Layer]:
    """Layers that, in turn, compute what `module` does in evaluation mode, as it is now."""
    if not _plain(module, nn.Sequential):
        return [module]
    layers: list[Layer] = []
    for layer in module:
        before = layers[-1] if layers else None
        if (
            _plain(layer, nn.BatchNorm2d)
            and _plain(before, nn.Conv2d)
            and before.padding_mode == "zeros"
        ):
            layers[-1] = _fold(before, layer)
        else:
            layers.append(layer)
    return layers


def _fold(conv: nn.Conv2d, bn: nn.BatchNorm2d) -> Layer:
    assert bn.running_mean is not None and bn.running_var is not None
    weight, bias = fuse_conv_bn_weights(
        conv.weight, conv.bias, bn.running_mean, bn.running_var, bn.eps, bn.weight, bn.bias
    )
    return partial(
        conv2d,
        weight=weight.detach(),
        bias=bias.detach(),
        stride=conv.stride,
        padding=conv.padding,
        dilation=conv.dilation,
        groups=conv.groups,
    )
