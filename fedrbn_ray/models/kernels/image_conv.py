"""The convolution that reads the image, with a faster gradient at the image.

That gradient has three channels, which leave most of a SIMD register empty. As a forward
convolution to a whole block of pixels at once it has 12 or more.
"""

from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import conv2d, pad


class ImageConv:
    """`conv2d` with fixed weights, a square kernel, and one stride and padding."""

    def __init__(self, weight: Tensor, bias: Tensor | None, stride: int, padding: int) -> None:
        self._weight, self._bias, self._stride, self._padding = weight, bias, stride, padding
        self._block = max(stride, 2)
        # Block n's pixels feed the outputs from n·step − before to n·step + after.
        self._step = self._block // stride
        self._before = (weight.shape[-1] - 1 - padding) // stride
        self._after = (self._block - 1 + padding) // stride

    def __call__(self, x: Tensor) -> Tensor:
        y: Tensor = _WithBlockGradient.apply(x, self)
        return y

    def forward(self, x: Tensor) -> Tensor:
        return conv2d(x, self._weight, self._bias, self._stride, self._padding)

    def backward(self, gradient: Tensor, height: int, width: int) -> Tensor:
        block, batch = self._block, len(gradient)
        rows, columns = -(-height // block), -(-width // block)
        reach = [(count - 1) * self._step + self._after + 1 for count in (rows, columns)]
        margin = max(self._before, reach[0] - gradient.shape[2], reach[1] - gradient.shape[3])
        if extra := margin - self._before:
            gradient = pad(gradient, (0, extra, 0, extra))
        blocks = conv2d(gradient, self._block_kernels, None, self._step, self._before)
        blocks = blocks[:, :, :rows, :columns].unflatten(1, (block, block, -1))
        pixels: Tensor = blocks.permute(0, 4, 1, 5, 2, 3)
        pixels = pixels.reshape(batch, rows * block, columns * block, -1)
        return pixels[:, :height, :width].permute(0, 3, 1, 2)

    @cached_property
    def _block_kernels(self) -> Tensor:
        reach = range(-self._before, self._after + 1)
        places = _places(self._weight.shape, self._block, self._stride, self._padding, reach)
        kernels = pad(self._weight.flatten(), (0, 1)).take(torch.from_numpy(places))
        return kernels.permute(0, 3, 1, 2)


def learning(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: int) -> Tensor:
    """`conv2d` whose weights get their usual gradient, and whose image gets the faster one."""
    y = conv2d(x.detach(), weight, bias, stride, padding)
    joined: Tensor = _ReachingTheImage.apply(y, x, weight, stride, padding)
    return joined


@cache
def _places(shape: torch.Size, block: int, stride: int, padding: int, reach: range) -> NDArray[Any]:
    """Of the block kernels' elements among the flat weights, which a zero follows."""
    outputs, _, kernel, _ = shape
    taps = np.arange(block)[:, None] + padding - stride * np.array(reach)
    taps = np.where((taps >= 0) & (taps < kernel), taps, kernel)
    places = np.arange(shape.numel()).reshape(shape)
    places = np.pad(places, [(0, 0), (0, 0), (0, 1), (0, 1)], constant_values=shape.numel())
    # (output, channel, row in block, row offset, column in block, column offset)
    places = places[:, :, taps[:, :, None, None], taps]
    return places.transpose(2, 4, 1, 3, 5, 0).reshape(-1, len(reach), len(reach), outputs).copy()


class _WithBlockGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, conv: ImageConv) -> Tensor:
        ctx.conv, ctx.size = conv, x.shape[2:]
        return conv.forward(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.conv.backward(gradient, *ctx.size), None


class _ReachingTheImage(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, x: Tensor, weight: Tensor, *geometry: int) -> Tensor:
        ctx.size, ctx.geometry = x.shape[2:], geometry
        ctx.save_for_backward(weight)
        ctx.mark_dirty(y)  # Or it would be a view, which an in-place ReLU may not follow.
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        conv = ImageConv(ctx.saved_tensors[0], None, *ctx.geometry)
        return gradient, conv.backward(gradient, *ctx.size), None, None, None
