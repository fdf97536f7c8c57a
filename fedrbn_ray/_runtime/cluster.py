"""Starting a local Ray that stays on this machine, or joining a cluster.

Ray reads some of its environment when it is imported, so this module imports it late, and must
be entered before any other module that imports Ray is loaded.
"""

import logging
import os
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from urllib.parse import urlsplit

from fedrbn_ray._errors import InputError
from fedrbn_ray._runtime.sizing import Node

_ALWAYS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Under `uv run`, Ray would upload the working directory and start its workers through uv.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # Tune would swallow Ctrl-C, and return as if the sweep had finished.
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    # They would copy every report to JSON, CSV and TensorBoard files that nothing reads.
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
}
# Despite its name, this keeps every socket on loopback on Linux too.
_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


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
def start_local(node: Node) -> Iterator[str]:
    """Yields the new cluster's address."""
    # A new head node asks cloud metadata servers where it runs, even with usage statistics off.
    # A proxy on a port that is bound, but never listened on, ends those requests on loopback.
    with socket.socket() as dead_end, _environment(_ALWAYS | _LOOPBACK):
        dead_end.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{dead_end.getsockname()[1]}"
        for_head = {"http_proxy": proxy, "no_proxy": "", "NO_PROXY": ""}
        # Workers inherit from the head, and get the user's own values back.
        for_workers = {name: os.getenv(name, os.getenv(name.upper(), "")) for name in for_head}
        import ray

        try:
            with _environment(for_head):
                ray.init(
                    address="local",
                    num_cpus=int(node.cpus),
                    num_gpus=node.gpus,
                    include_dashboard=False,
                    runtime_env={"env_vars": for_workers},
                )
            yield str(ray.get_runtime_context().gcs_address)
        finally:
            ray.shutdown()


@contextmanager
def join(address: str) -> Iterator[list[Node]]:
    """Yields the cluster's nodes."""
    if address != "auto":
        _check_reachable(address)
    with _environment(_ALWAYS):
        import ray

        try:
            try:
                ray.init(address=address, logging_level=logging.ERROR)
            except (ConnectionError, RuntimeError, ray.exceptions.RayError) as error:
                raise InputError(f"cannot join the Ray cluster at {address}: {error}") from None
            yield live_nodes()
        finally:
            ray.shutdown()


def live_nodes() -> list[Node]:
    import ray

    resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return [
        Node(has.get("CPU", 0), int(has.get("GPU", 0)), int(has.get("memory", 0)))
        for has in resources
    ]


def job_address() -> str | None:
    """Under `ray job submit`, the cluster that the job was sent to."""
    return "auto" if "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ else None


def _check_reachable(address: str) -> None:
    """Ray itself would retry a wrong address for minutes."""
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
