"""Where in the user's own code an error arose."""

import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedrbn_ray.utils.errors import InputError
from fedrbn_ray.utils.source import PACKAGE

_NOT_USERS = (sysconfig.get_path("stdlib"), f"{PACKAGE}/")
_TYPED_IN = ("<string>", "<stdin>", "<ipython-input", "<python-input")


def is_users_file(file: str) -> bool:
    """Whether no installation holds it, so that another machine cannot be expected to."""
    return file.endswith(".py") and "-packages/" not in file and not file.startswith(_NOT_USERS)


def _is_users(frame: traceback.FrameSummary) -> bool:
    return is_users_file(frame.filename) or frame.filename.startswith(_TYPED_IN)


def place(error: BaseException) -> str:
    """The last line of the user's own code that an error passed through."""
    frames = [*filter(_is_users, traceback.extract_tb(error.__traceback__))]
    return f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""


def users_traceback(error: BaseException) -> str:
    """As Python prints it, without our frames above the user's."""
    trace = traceback.TracebackException.from_exception(error)
    del trace.stack[: next((n for n, frame in enumerate(trace.stack) if _is_users(frame)), 0)]
    return "".join(trace.format())


@contextmanager
def user_code(what: str) -> Iterator[None]:
    """The user's code may raise anything, or exit."""
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"{what}: {type(error).__name__}: {error}{place(error)}") from error
