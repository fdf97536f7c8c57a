"""Commands import torch late, for a quick --help, and then at the least cost."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def never_collected() -> Iterator[None]:
    """The collector would search torch's objects for a second and more, at the start and exit."""
    gc.disable()
    try:
        yield
        gc.freeze()
    finally:
        gc.enable()
