"""Why a trial stopped: whether a restart can help, and one line for the user."""

import torch
from ray.exceptions import OutOfMemoryError, RayError, RayTaskError

from fedrbn_ray._errors import DivergedError, InputError, StorageError

_LESS_MEMORY = "lower --actors or --batch-size, or raise --cpus-per-actor so that fewer run at once"


class ClientsLostError(Exception):
    """Client actors die again and again."""


def _root(error: BaseException) -> BaseException:
    while isinstance(error, RayTaskError):
        error = error.cause
    return error


def is_loss(error: BaseException) -> bool:
    """A process, a node or an object is gone. Any other error would only come again."""
    return isinstance(_root(error), RayError)


def describe(error: BaseException) -> str:
    error = _root(error)
    if isinstance(error, DivergedError):
        return f"training diverged ({error}); try a lower --lr"
    if isinstance(error, InputError | StorageError | ClientsLostError):
        return str(error)
    if isinstance(error, torch.OutOfMemoryError):
        return "a GPU ran out of memory; raise --gpus-per-actor, or lower --batch-size"
    if isinstance(error, MemoryError | OutOfMemoryError) or "can't allocate memory" in str(error):
        return f"a node ran out of memory; {_LESS_MEMORY}"
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    if "SIGKILL" in str(error):
        return f"its process was killed, as happens when memory runs out; if so, {_LESS_MEMORY}"
    # An actor that failed to start carries the real cause at the end of a traceback.
    return f"{type(error).__name__}: {' '.join(dict.fromkeys(lines[:1] + lines[-1:]))}"
