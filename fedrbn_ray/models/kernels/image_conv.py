"""The convolution that reads the image, with a faster gradient for the attack.

That gradient has three channels, which leave most of a SIMD register empty. As a forward
convolution to a whole block of pixels at once it has 12 or more.
"""

from functools import cached_property
from typing import Any

import torch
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
        outputs, _, kernel, _ = self._weight.shape
        device = self._weight.device
        offsets = torch.arange(-self._before, self._after + 1, device=device)
        taps = torch.arange(self._block, device=device)[:, None] + self._padding
        taps = taps - self._stride * offsets
        taps = taps.where((taps >= 0) & (taps < kernel), kernel)  # The padding's zero.
        # (output, channel, row in block, row offset, column in block, column offset)
        kernels = pad(self._weight, (0, 1, 0, 1))[:, :, taps[:, :, None, None], taps]
        kernels = kernels.permute(2, 4, 1, 3, 5, 0).reshape(-1, len(offsets), len(offsets), outputs)
        return kernels.permute(0, 3, 1, 2)


class _WithBlockGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, conv: ImageConv) -> Tensor:
        ctx.conv, ctx.size = conv, x.shape[2:]
        return conv.forward(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.conv.backward(gradient, *ctx.size), None
