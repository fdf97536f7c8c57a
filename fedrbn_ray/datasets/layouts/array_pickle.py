"""Reading a pickle of NumPy arrays without letting it run code."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedrbn_ray.utils.errors import InputError


def _reconstruct(*_: object) -> NDArray[Any]:
    """The blank array that the pickle's next instruction fills."""
    return np.empty(0, np.uint8)


def _frombuffer(buffer: bytes, dtype: Any, shape: Any, order: Any, axes: Any = None) -> Any:
    flat = np.frombuffer(buffer, dtype)
    if order == "K" and axes is not None:
        return flat.reshape(shape).transpose(axes)
    return flat.reshape(shape, order=order)


_ADMITTED: dict[tuple[str, str], object] = {
    # Only ever an argument. The real class could be called to build object pointers from bytes.
    ("numpy", "ndarray"): None,
    ("numpy", "dtype"): np.dtype,
    ("numpy.core.multiarray", "_reconstruct"): _reconstruct,
    ("numpy.core.numeric", "_frombuffer"): _frombuffer,
}


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        key = (module.replace("numpy._core.", "numpy.core."), name)
        if key not in _ADMITTED:
            raise pickle.UnpicklingError(f"it names {module}.{name}, which is not admitted")
        return _ADMITTED[key]


def load_arrays(path: Path) -> Any:
    with path.open("rb") as file:
        try:
            return _ArrayUnpickler(file, encoding="latin1").load()
        except Exception as error:  # A damaged pickle can raise nearly anything.
            raise InputError(f"{path} is not a pickle of NumPy arrays: {error}") from None
