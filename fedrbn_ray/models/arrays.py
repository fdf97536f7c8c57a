"""State travels and is stored as NumPy arrays, which leave Ray's object store without a copy."""

from collections.abc import Mapping
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from fedrbn_ray.utils.errors import InputError

Arrays = dict[str, NDArray[Any]]
Tensors = dict[str, Tensor]


def to_tensors(arrays: Arrays) -> Tensors:
    """Copies, which a hook may change in place."""
    return {name: torch.from_numpy(array.copy()) for name, array in arrays.items()}


def to_arrays(tensors: object, what: str) -> Arrays:
    """Copies, since a hook may give views of the network, which the next user changes."""
    return {name: t.numpy(force=True).copy() for name, t in by_name(tensors, what).items()}


def by_name(tensors: object, what: str) -> Mapping[str, Tensor]:
    """What a hook gave, if it is tensors by name."""
    if not isinstance(tensors, Mapping):
        hint = "; is a `return` missing?" if tensors is None else ""
        raise InputError(f"{what} must be a dict of tensors, not {type(tensors).__name__}{hint}")
    for name, value in tensors.items():
        if not (isinstance(name, str) and isinstance(value, Tensor)):
            raise InputError(
                f"{what} holds tensors by name, and {name!r} is not one; use torch.tensor"
            )
    return tensors
