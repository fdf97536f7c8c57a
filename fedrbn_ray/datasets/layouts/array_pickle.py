"""Reading a pickle of NumPy arrays without letting it run code."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedrbn_ray.datasets.files import reading_as


def _reconstruct(*_: object) -> NDArray[Any]:
    """The blank array that the pickle's next instruction fills."""
    return np.empty(0, np.uint8)


def _frombuffer(buffer: bytes, dtype: Any, shape: Any, order: Any, axes: Any = None) -> Any:
    flat = np.frombuffer(buffer, dtype)
    if order == "K" and axes is not None:
        return flat.reshape(shape).transpose(axes)
    return flat.reshape(shape, order=order)


def _latin1(text: str, _: object) -> bytes:
    """How Python 3 writes bytes in protocol 2. The real function could import any codec."""
    return text.encode("latin1")


_ADMITTED: dict[tuple[str, str], object] = {
    ("_codecs", "encode"): _latin1,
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
    with reading_as("a pickle of NumPy arrays", path), path.open("rb") as file:
        return _ArrayUnpickler(file, encoding="latin1").load()
