"""Choosing a fast path for each layer of a plain `nn.Sequential`. All else runs as it is.

The choice depends on types and shapes alone, never on timing, so that every actor makes the same.
"""

from collections.abc import Callable
from functools import partial
from typing import TypeGuard, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d
from torch.nn.utils.fusion import fuse_conv_bn_weights

from fedrbn_ray.models.kernels import dft_conv, image_conv
from fedrbn_ray.models.kernels.gradient import Gradient
from fedrbn_ray.models.kernels.wide_linear import is_wide, product

Layer = Callable[[Tensor], Tensor]
_Kind = TypeVar("_Kind", bound=nn.Module)

# The DFT's products are small, and run at about half the rate of a direct convolution.
_DFT_SAVING = 2.5
_LARGEST_SPECTRUM = 2**25  # Elements of a layer's transformed kernels.


def _plain(module: object, kind: type[_Kind]) -> TypeGuard[_Kind]:
    """A subclass, a hook or a replaced `forward` may compute anything."""
    return (
        isinstance(module, nn.Module)
        and type(module) is kind
        and "forward" not in vars(module)
        and not (module._forward_hooks or module._forward_pre_hooks)
        and not (module._backward_hooks or module._backward_pre_hooks)
        and not any(p._backward_hooks for p in module.parameters(recurse=False))
    )


def plain_conv(module: object) -> TypeGuard[nn.Conv2d]:
    return _plain(module, nn.Conv2d) and module.padding_mode == "zeros"


def foldable(bn: object) -> TypeGuard[nn.BatchNorm2d]:
    return _plain(bn, nn.BatchNorm2d) and not bn.training and bn.running_mean is not None


def in_order(module: nn.Module) -> list[nn.Module]:
    """The parts that run one after another. Any but a plain `nn.Sequential` is one part."""
    if not _plain(module, nn.Sequential):
        return [module]
    layers = [layer for child in module for layer in in_order(child)]
    for place in range(len(layers) - 1):
        first, second = layers[place : place + 2]
        # The two commute, and pooling first leaves ReLU a quarter of the work.
        if _plain(first, nn.ReLU) and _plain(second, nn.MaxPool2d) and not second.return_indices:
            layers[place : place + 2] = second, first
        # ReLU's backward pass is slow on a gradient that is laid out unlike its output.
        if _plain(first, nn.ReLU) and _plain(second, nn.Flatten):
            layers[place : place + 2] = second, first
    return layers


def training_layers(module: nn.Module, gradient: Gradient) -> list[Layer]:
    """Layers that, in turn, compute what `module` does on a CPU, as its weights change."""

    def fast(layer: nn.Module) -> Layer:
        if plain_conv(layer):
            return lambda x: _convolution(layer, layer.weight, layer.bias, x, fixed=False)(x)
        return partial(gradient.linear, layer) if _plain(layer, nn.Linear) else layer

    return [fast(layer) for layer in in_order(module)]


@torch.no_grad()
def fixed_layers(module: nn.Module, cpu_kernels: bool) -> list[Layer]:
    """Layers that, in turn, compute what `module` does in evaluation mode, as it is now."""
    layers: list[Layer] = []
    pending = in_order(module)
    while pending:
        layer = pending.pop(0)
        if plain_conv(layer):
            bn = None
            if pending and foldable(pending[0]):
                bn = pending[0]
                del pending[0]
            layers.append(fixed_conv(layer, bn, cpu_kernels))
        elif cpu_kernels and _plain(layer, nn.Linear):
            layers.append(partial(_fixed_linear, layer))
        else:
            layers.append(layer)
    return layers


def fixed_conv(
    conv: nn.Conv2d, bn: nn.BatchNorm2d | None, cpu_kernels: bool, inner: bool = False
) -> Layer:
    """The convolution, and the BN after it."""
    weight, bias = conv.weight, conv.bias
    if bn is not None:
        assert bn.running_mean is not None and bn.running_var is not None
        folded = bn.running_mean, bn.running_var, bn.eps, bn.weight, bn.bias
        weight, bias = fuse_conv_bn_weights(weight, bias, *folded)
    if inner and cpu_kernels:  # All after it follow.
        weight = weight.contiguous(memory_format=torch.channels_last)
    fixed = conv, weight.detach(), bias if bias is None else bias.detach()
    # In a deep network, the DFT's many transformed kernels would cost more than they save.
    prepares = cpu_kernels and not (inner and conv.in_channels > 3)
    return _FixedConv(*fixed) if prepares else _direct(*fixed)


def _fixed_linear(layer: nn.Linear, x: Tensor) -> Tensor:
    y: Tensor = product(x, layer.weight) if (wide := is_wide(layer.weight, x)) else layer(x)
    return y + layer.bias if wide and layer.bias is not None else y


class _FixedConv:
    """Prepares the kernels once for each size of image."""

    def __init__(self, conv: nn.Conv2d, weight: Tensor, bias: Tensor | None) -> None:
        self._prepare = partial(_convolution, conv, weight, bias, fixed=True)
        self._direct = _direct(conv, weight, bias)
        self._prepared: dict[torch.Size, Layer] = {}

    def __call__(self, x: Tensor) -> Tensor:
        # A model may have an autocast of its own, and a DFT needs more bits.
        if torch.is_autocast_enabled("cpu"):
            return self._direct(x)
        size = x.shape[1:]
        if size not in self._prepared:
            self._prepared[size] = self._prepare(x)
        return self._prepared[size](x)


def _direct(conv: nn.Conv2d, weight: Tensor, bias: Tensor | None) -> Layer:
    return lambda x: conv2d(x, weight, bias, conv.stride, conv.padding, conv.dilation, conv.groups)


def _convolution(
    conv: nn.Conv2d, weight: Tensor, bias: Tensor | None, x: Tensor, fixed: bool
) -> Layer:
    regular = (
        x.dim() == 4
        and not isinstance(conv.padding, str)
        and (conv.groups, *conv.dilation) == (1, 1, 1)
        and all(a == b for a, b in (conv.kernel_size, conv.stride, conv.padding))
    )
    if regular:
        kernel, stride, padding = conv.kernel_size[0], conv.stride[0], int(conv.padding[0])
        # A DFT's rounding gives a sign to a gradient of exactly 0, most of all right at the image.
        if conv.in_channels <= 3:
            if fixed and padding < kernel:
                return image_conv.ImageConv(weight, bias, stride, padding)
            if x.requires_grad and padding < kernel and not torch.is_autocast_enabled("cpu"):
                return lambda x: image_conv.learning(x, weight, bias, stride, padding)
        elif stride == 1 and kernel == 2 * padding + 1 and _dft_pays(weight, x, fixed):
            return dft_conv.DftConv(weight, bias, *x.shape[2:])
    return _direct(conv, weight, bias)


def _dft_pays(weight: Tensor, x: Tensor, fixed: bool) -> bool:
    batch, _, height, width = x.shape
    cost = dft_conv.cost(weight, height, width)
    # Weights that change are transformed in every pass.
    macs = cost.image_macs + (0 if fixed else cost.kernel_macs / max(batch, 1))
    direct = height * width * weight.numel()
    return _DFT_SAVING * macs <= direct and cost.kernel_elements <= _LARGEST_SPECTRUM
