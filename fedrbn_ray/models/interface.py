"""What a model receives and returns: from RGB pixels to its input, and its output to logits."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fedrbn_ray.models.quirks import NORMALIZATIONS, Normalization
from fedrbn_ray.utils.errors import InputError

DECLARATION = "fedrbn_normalize"


def declared_normalization(module: nn.Module) -> Normalization | None:
    """The model may have been wrapped since, as in `nn.Sequential(backbone, head)`."""
    found = {_parse(getattr(m, DECLARATION)) for m in module.modules() if hasattr(m, DECLARATION)}
    if hasattr(module, DECLARATION):
        return _parse(getattr(module, DECLARATION))
    if len(found) > 1:
        raise InputError(f"the model's parts differ in {DECLARATION}; set it on the whole model")
    return next(iter(found), None)


def _parse(declared: Any) -> Normalization:
    try:
        if isinstance(declared, str):
            return NORMALIZATIONS[declared]
        mean, std = normalization = Normalization.of(*declared)
        if {len(mean), len(std)} <= {1, 3} and all(0 <= m <= 1 for m in mean) and min(std) > 0:
            return normalization
    except (KeyError, TypeError, ValueError):
        pass
    raise InputError(
        f"the model's {DECLARATION} is {declared!r}, but must be one of "
        f"{', '.join(map(repr, NORMALIZATIONS))}, or (mean, std) with one or three numbers each, "
        "for pixels in [0, 1]"
    )


class Preprocess(nn.Module):
    """Inside the network, so that every model meets the same attack on the same pixels."""

    mean: Tensor
    std: Tensor

    def __init__(self, normalization: Normalization, grey: bool = False) -> None:
        super().__init__()
        self._name, self._grey = normalization.name, grey
        for name, values in normalization._asdict().items():
            self.register_buffer(name, torch.tensor(values, dtype=torch.float64).view(-1, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        if self._grey:  # Pillow's weights, in a form that leaves a grey image exactly as it is.
            x = x.expand(-1, 3, -1, -1)
            x = x[:, 1:2] + 0.299 * (x[:, :1] - x[:, 1:2]) + 0.114 * (x[:, 2:] - x[:, 1:2])
        if self._name == "half":
            return x.mul(2).sub_(1)
        return x if self._name == "none" else (x - self.mean) / self.std


def parts(output: Any) -> Mapping[Any, Any]:
    if isinstance(output, tuple | list):
        names = getattr(output, "_fields", range(len(output)))
        return dict(zip(names, output, strict=True))
    return output if isinstance(output, Mapping) else getattr(output, "__dict__", {})


def candidates(output: Any, shape: tuple[int, ...]) -> list[Any]:
    """The keys of the parts of an output that could be the logits."""
    return [k for k, v in parts(output).items() if isinstance(v, Tensor) and v.shape == shape]


def logits_key(output: Any, shape: tuple[int, ...]) -> Any:
    """The part that is called so, or else the one of their shape, or else a tuple's first such."""
    if isinstance(parts(output).get("logits"), Tensor):
        return "logits"
    fitting = candidates(output, shape)
    if len(fitting) == 1 or (fitting and isinstance(output, tuple | list)):
        return fitting[0]
    raise InputError(
        f"the model returns a {type(output).__name__} with {len(fitting)} tensors of the logits' "
        f"shape, {shape}; return the logits alone, or in a dict under 'logits'"
    )


def logits_of(output: Any, shape: tuple[int, ...]) -> Tensor:
    return output if isinstance(output, Tensor) else parts(output)[logits_key(output, shape)]


def dtype_of(module: nn.Module) -> torch.dtype:
    """That of its input."""
    return next(weight.dtype for weight in module.parameters() if weight.is_floating_point())
