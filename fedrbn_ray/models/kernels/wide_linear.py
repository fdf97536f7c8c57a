"""A linear layer whose weights far outnumber a batch's activations."""

from typing import Any

import torch
from torch import Tensor

# Up to this inner size, BLAS reads a product's large matrix where it lies, and does not repack it.
_SLAB = 32
_FEW_ROWS = 48  # With more, repacking pays.
# MKL is tuned for Intel. Its backward pass beats oneDNN's there, and takes twice as long on AMD.
_INTEL = "Intel" in torch.cpu.get_capabilities().get("cpu_name", "")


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


def add_product(weight: Tensor, delta: Tensor, x: Tensor, scale: float) -> None:
    """W += scale·ΔᵀX"""
    _add_in_slabs(weight, delta, x, _SLAB if len(x) <= 2 * _SLAB else len(x), scale)


def _add_in_slabs(total: Tensor, delta: Tensor, x: Tensor, rows: int, scale: float = 1) -> None:
    for some_delta, some_x in zip(delta.split(rows), x.split(rows), strict=True):
        total.addmm_(some_delta.T, some_x, alpha=scale)


class _Streamed(torch.autograd.Function):
    """BLAS repacks the weights in every call. In these roles, oneDNN reads them where they lie."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        pair = (weight, x.contiguous()) if (swapped := weight.is_contiguous()) else (x, weight)
        y: Tensor = torch.ops.mkldnn._linear_pointwise(*pair, None, "none", [], "")
        return y.T.clone(memory_format=torch.contiguous_format) if swapped else y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (weight,) = ctx.saved_tensors
        if not _INTEL:
            return product(gradient, weight.T), None
        rows = _SLAB if len(gradient) <= _FEW_ROWS else len(weight)
        total = gradient.new_zeros(len(gradient), weight.shape[1])
        _add_in_slabs(total, gradient.T, weight, rows)
        return total, None
