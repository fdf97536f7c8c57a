"""Telling a lost process, which a restart mends, from an error, which would only come again."""

from collections.abc import Iterator
from contextlib import contextmanager

from ray.exceptions import OutOfMemoryError, RayError, RayTaskError

from fedrbn_ray.backends.failures import LESS_MEMORY, TrialError, explain


def _root(error: BaseException) -> BaseException:
    while isinstance(error, RayTaskError):
        error = error.cause
    return error


def is_loss(error: BaseException) -> bool:
    """A process, a node or an object is gone."""
    return isinstance(_root(error), RayError)


def explain_remote(error: BaseException) -> TrialError:
    error = _root(error)
    if isinstance(error, OutOfMemoryError):
        return explain(MemoryError())
    if is_loss(error) and "SIGKILL" in str(error):
        killed = "its process was killed, as happens when memory runs out"
        return TrialError(f"{killed}; if so, {LESS_MEMORY}")
    return explain(error)


@contextmanager
def explained() -> Iterator[None]:
    """In an actor, which alone has the error's frames."""
    try:
        yield
    except Exception as error:
        raise explain(error) from None
