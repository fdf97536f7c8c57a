"""Starting a local Ray that stays on this machine, or joining a cluster."""

import logging
import os
import shlex
import socket
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

import ray
from ray._private import ray_constants, ray_logging, services, worker
from ray._private.node import Node as RayNode

from fedrbn_ray.backends.ray import local_setup
from fedrbn_ray.backends.ray.nodes import live_nodes
from fedrbn_ray.backends.sizing import Node
from fedrbn_ray.utils.errors import InputError
from fedrbn_ray.utils.janitor import ending_with_us
from fedrbn_ray.utils.process_state import signals_restored
from fedrbn_ray.utils.text import without_flag

_ALWAYS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_COLOR_PREFIX": "0",
    "RAY_AIR_NEW_OUTPUT": "0",  # The new one prints a banner even when told to be silent.
    # Tune would swallow Ctrl-C, and return as if the sweep had finished.
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    # They would copy every report to JSON, CSV and TensorBoard files that nothing reads.
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
}
# Despite its name, this keeps every socket on loopback on Linux too.
_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_SECONDS_FOR_A_RAYLET = 3  # It starts a moment after its head answers.


@contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def _session(at_start: Mapping[str, str], **options: Any) -> Iterator[None]:
    """Ray reads these switches when it is imported, which the caller may have done long ago."""
    # Under `uv run`, Ray would upload the working directory and start its workers through uv.
    without_uv = mock.patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False)
    with _environment(_ALWAYS), without_uv:
        try:
            # Ray's own SIGTERM handler drains the node for 30 s, and can then abort the process.
            with signals_restored(), _environment(at_start):
                ray.init(**options)
            yield
        finally:
            ray.shutdown()


@contextmanager
def start_local(node: Node) -> Iterator[str]:
    """Yields the new cluster's address."""
    # A new head node asks cloud metadata servers where it runs, even with usage statistics off.
    # A proxy on a port that is bound, but never listened on, ends those requests on loopback.
    with socket.socket() as dead_end, ExitStack() as stack:
        stack.enter_context(_environment(_LOOPBACK | local_setup.token()))
        dead_end.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{dead_end.getsockname()[1]}"
        for_head = {"http_proxy": proxy, "no_proxy": "", "NO_PROXY": ""}
        # Workers inherit from the head, and get the user's own values back.
        users = {name: os.getenv(name, os.getenv(name.upper(), "")) for name in for_head}
        options = local_setup.folders(stack) | local_setup.memory(node)
        options |= {"num_cpus": int(node.cpus), "num_gpus": node.gpus, "include_dashboard": False}
        # At once, so that a round's sums take the place of the last one's.
        options["_system_config"] = {"free_objects_period_milliseconds": 0}
        session = _session(for_head, address="local", runtime_env={"env_vars": users}, **options)
        with (
            mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
            # An autoscaler and the sender of usage statistics would each take 60 MB to do nothing.
            mock.patch.multiple(RayNode, start_monitor=mock.DEFAULT, start_api_server=mock.DEFAULT),
            session,
            ending_with_us(_servers()),
        ):
            yield str(ray.get_runtime_context().gcs_address)


def _servers() -> dict[str, int]:
    """Ray ends them with this process, but not the workers that they have started."""
    started: Any = worker._global_node
    return {
        f"Ray's {name}": started.all_processes[name][0].process.pid
        for name in ("raylet", "gcs_server")
    }


@contextmanager
def join(address: str) -> Iterator[list[Node]]:
    """Yields the cluster's nodes. A Ray that the caller has started stays as it is."""
    # An autoscaler would call it an error that the run could use more nodes than there are.
    with mock.patch.object(ray_constants, "AUTOSCALER_EVENTS", 0), ExitStack() as stack:
        if ray.is_initialized():
            if address not in ("auto", callers := ray.get_runtime_context().gcs_address):
                raise InputError(f"address is {address}, but this process has joined {callers}")
            stack.enter_context(_environment(_ALWAYS))
        else:
            if address != "auto":
                _check_reachable(address)
                _check_on_a_node(address)
            try:
                with logging_to(logging.NullHandler()):
                    stack.enter_context(_session({}, address=address))
            except (ConnectionError, RuntimeError, ray.exceptions.RayError) as error:
                raise InputError(f"cannot join the Ray cluster at {address}: {error}") from None
        yield live_nodes(ask_gpus=True)


@contextmanager
def logging_to(handler: logging.Handler) -> Iterator[None]:
    """Ray's own messages go there. What actors print reaches the user, every line of it."""
    with (
        closing(handler),
        mock.patch.object(logging.getLogger("ray"), "handlers", [handler]),
        # Ray takes lines that differ only in their numbers for repeats.
        mock.patch.object(ray_logging, "RAY_DEDUP_LOGS", False),
    ):
        yield


def implied_address() -> str | None:
    """Of the caller's own Ray, or under `ray job submit` of the cluster that has the job."""
    return "auto" if ray.is_initialized() or "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ else None


def _check_reachable(address: str) -> None:
    """Ray itself would retry a wrong address for minutes."""
    if "://" in address:
        raise InputError(
            f"--address {address} is not the HOST:PORT of Ray's head; {_as_a_job(address)}"
        )
    try:
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not (host and port):
        raise InputError(f"--address is {address!r}, but must be HOST:PORT or auto")
    try:
        socket.create_connection((host, port), timeout=10).close()
    except OSError as error:
        raise InputError(f"no Ray cluster answers at {address}: {error}") from None


def _check_on_a_node(address: str) -> None:
    """Ray would look for this machine's raylet for a minute."""
    deadline = time.monotonic() + _SECONDS_FOR_A_RAYLET
    while not services.find_node_ids():
        if time.monotonic() > deadline:
            raise InputError(f"this machine is no node of {address}; {_as_a_job(address)}")
        time.sleep(0.5)


def _as_a_job(address: str) -> str:
    """Under Ray Jobs the command runs on the head, and finds the cluster by itself."""
    scheme, _, rest = address.rpartition("://")
    jobs = address if scheme.startswith("http") else f"http://{rest.rsplit(':', 1)[0]}:8265"
    script, flags = Path(sys.argv[0]), sys.argv[1:]
    if "fedrbn_ray" in script.parts[-2:] or script.name == "fedrbn":
        command = ["fedrbn"] if script.stem in ("fedrbn", "__main__") else ["fedrbn", script.stem]
    else:  # A call of the API.
        command, flags = ["python", "YOUR_SCRIPT.py"], []
    flags = without_flag(flags, "--address")
    submit = ["ray", "job", "submit", "--address", jobs, "--working-dir", ".", "--"]
    return (
        "from outside a cluster, submit the command as a job, with an --out that all nodes see: "
        + shlex.join([*submit, *command, *flags])
    )
