"""Running a call in a process of its own.

A run starts a Ray, sets signal handlers, redirects output and seeds global generators. None of
that may reach the caller, who may be a notebook or have a Ray already.
"""

import os
import pickle
import pkgutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedrbn_ray import _plugins
from fedrbn_ray._errors import EvaluationError, InputError, StorageError


def call(function: str, *arguments: Any, plugins: Mapping[str, _plugins.Plugin]) -> Any:
    with tempfile.TemporaryDirectory(prefix="fedrbn-") as folder:
        file = Path(folder, "call")
        file.write_bytes(pickle.dumps((function, arguments, plugins)))
        sys.stdout.flush()
        terminal = sys.stdout.isatty() and sys.stdout is sys.__stdout__
        paths = os.pathsep.join(str(Path(path).absolute()) for path in sys.path)
        with subprocess.Popen(
            [sys.executable, "-u", "-P", "-m", __name__, file],
            env=os.environ
            | {"PYTHONPATH": paths}
            | ({} if terminal else {"PYTHONIOENCODING": "utf-8"}),
            stdin=subprocess.PIPE,
            stdout=None if terminal else subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,  # So that Ctrl-C reaches it once, from here.
        ) as child:
            try:
                _relay(child)
            except KeyboardInterrupt:
                child.send_signal(signal.SIGINT)
                _relay(child)
                raise
        if child.returncode:
            raise RuntimeError(f"the run's process ended with status {child.returncode}")
        outcome = pickle.loads(file.read_bytes())
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def _relay(child: "subprocess.Popen[str]") -> None:
    encoding = sys.stdout.encoding or "utf-8"
    for line in child.stdout or ():
        print(line.encode(encoding, "replace").decode(encoding), end="", flush=True)
    child.wait()


def _end_with_the_caller() -> None:
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGINT)


def _serve() -> None:
    file = Path(sys.argv.pop())
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits none.
    threading.Thread(target=_end_with_the_caller, daemon=True).start()
    function, arguments, plugins = pickle.loads(file.read_bytes())
    _plugins.install(plugins)
    try:
        outcome = pkgutil.resolve_name(function)(*arguments)
    except InputError as error:
        outcome = ValueError(str(error))
    except (EvaluationError, StorageError) as error:
        outcome = RuntimeError(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
    file.write_bytes(pickle.dumps(outcome))


if __name__ == "__main__":
    _serve()
