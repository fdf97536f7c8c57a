"""A linear layer whose weights far outnumber a batch's activations."""

from typing import Any

import torch
from torch import Tensor


def is_wide(weight: Tensor, x: Tensor) -> bool:
    """Whether the weights outgrow the cache, and four times the inputs and outputs together."""
    size = weight.numel()
    return x.dim() == 2 and size >= 2**19 and size >= 4 * len(x) * sum(weight.shape)


def product(x: Tensor, weight: Tensor) -> Tensor:
    """x Wᵀ, with a gradient for x alone."""
    weight = weight.detach()
    if x.is_cpu and x.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        y: Tensor = _Streamed.apply(x, weight)
        return y
    return x @ weight.T


class _Streamed(torch.autograd.Function):
    """BLAS repacks the weights in every call. With the roles swapped, oneDNN repacks the batch."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        y: Tensor = torch.ops.mkldnn._linear_pointwise(weight, x.contiguous(), None, "none", [], "")
        return y.T.clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient @ ctx.saved_tensors[0], None
