"""Why a trial stopped: one line for the user, and a traceback where that helps."""

import torch

from fedrbn_ray.utils.errors import DivergedError, InputError, StorageError
from fedrbn_ray.utils.tracebacks import place, users_traceback

LESS_MEMORY = "lower --actors or --batch-size, or raise --cpus-per-actor so that fewer run at once"


class TrialError(Exception):
    """Only text, so that it crosses processes whatever the user's own exception holds."""

    def __init__(self, cause: str, traceback: str = "") -> None:
        super().__init__(cause, traceback)
        self.cause, self.traceback = cause, traceback

    def __str__(self) -> str:
        return self.cause


def explain(error: BaseException) -> TrialError:
    if isinstance(error, TrialError):
        return error
    if isinstance(error, DivergedError):
        return TrialError(f"training diverged ({error}); try a lower --lr")
    if isinstance(error, torch.OutOfMemoryError):
        return TrialError("a GPU ran out of memory; raise --gpus-per-actor, or lower --batch-size")
    if isinstance(error, MemoryError) or "can't allocate memory" in str(error):
        return TrialError(f"a node ran out of memory; {LESS_MEMORY}")
    if isinstance(error, InputError | StorageError):
        return TrialError(f"{error}{place(error)}", users_traceback(error) if place(error) else "")
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    # An actor that failed to start carries the real cause at the end of a traceback.
    message = " ".join(dict.fromkeys(lines[:1] + lines[-1:]))
    return TrialError(f"{type(error).__name__}: {message}{place(error)}", users_traceback(error))
