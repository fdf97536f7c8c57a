"""Telling a frozen actor from a slow one. The probe's process imports this, and no torch."""

import os
import socket
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, NamedTuple

import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

_State = Literal["working", "idle", "frozen"]
_PROBES = 6  # In a row, which together last as long as an actor may be frozen.
_IDLE_SHARE = 0.05  # Of a core. Ray's own threads use a little in any process.


class Heartbeat(NamedTuple):
    node: str
    host: str
    pid: int
    port: int


def start_heartbeat() -> Heartbeat:
    """A thread that answers on loopback whenever Python can run in this process."""
    server = socket.create_server(("127.0.0.1", 0))

    def answer() -> None:
        while True:
            with suppress(OSError), server.accept()[0] as asker:
                asker.sendall(b"!")

    threading.Thread(target=answer, daemon=True).start()
    node = ray.get_runtime_context().get_node_id()
    return Heartbeat(node, ray.util.get_node_ip_address(), os.getpid(), server.getsockname()[1])


def probe(heartbeat: Heartbeat, seconds: float, kill: bool) -> _State:
    """On the actor's node. A long call into C may keep a working actor from answering."""
    process, answered = psutil.Process(heartbeat.pid), True

    def used() -> float:
        return sum(process.cpu_times()[:2])

    before = used()
    # The system accepts even for a stopped process, so a failure here is the probe's own.
    with socket.create_connection(("127.0.0.1", heartbeat.port), 1) as asking:
        time.sleep(seconds)
        try:
            asking.recv(1)
        except TimeoutError:
            answered = process.status() == psutil.STATUS_DISK_SLEEP  # A slow disk is no freeze.
    if used() - before > _IDLE_SHARE * seconds or process.status() == psutil.STATUS_RUNNING:
        return "working"
    if kill and not answered:
        process.kill()  # Ray's own way asks the process to exit.
    return "idle" if answered else "frozen"


@dataclass
class _Wait:
    since: float
    due: float
    probing: "ray.ObjectRef[_State] | None" = None
    frozen: int = 0
    told: str = ""


class Watchdog:
    """Probes the actors that keep their caller waiting. Their deaths are for it to handle."""

    def __init__(self, kind: str, seconds: float, say: Callable[[str], None], idles: bool) -> None:
        """An actor that `idles` waits for others as part of its work."""
        self._kind, self._seconds, self._say, self._idles = kind, seconds, say, idles
        self._waits: dict[Heartbeat, _Wait] = {}
        self.killed: set[Heartbeat] = set()

    def heard(self, heartbeat: Heartbeat) -> None:
        self._waits.pop(heartbeat, None)

    def check(self, awaited: Mapping[Heartbeat, str]) -> None:
        """With what each is doing. It returns at once, and should be called every second or so."""
        now = time.monotonic()
        self._waits = {
            p: self._waits.get(p) or _Wait(now, now + self._seconds / 2) for p in awaited
        }
        for heartbeat, wait in self._waits.items():
            if wait.probing and ray.wait([wait.probing], timeout=0)[0]:
                self._read(heartbeat, wait, awaited[heartbeat])
            elif not wait.probing and now >= wait.due:
                there = NodeAffinitySchedulingStrategy(heartbeat.node, soft=False)
                task = ray.remote(probe).options(num_cpus=0, scheduling_strategy=there)
                if last := wait.frozen == _PROBES - 1:
                    self.killed.add(heartbeat)
                wait.probing = task.remote(heartbeat, self._seconds / _PROBES, last)

    def _read(self, heartbeat: Heartbeat, wait: _Wait, work: str) -> None:
        assert wait.probing
        state, now = "working", time.monotonic()
        with suppress(ray.exceptions.RayError):  # It has died, or the probe has.
            state = ray.get(wait.probing)
        wait.probing, wait.frozen = None, wait.frozen + 1 if state == "frozen" else 0
        if not wait.frozen:
            wait.due = now + self._seconds / 2
            self.killed.discard(heartbeat)
        if state in ("working", wait.told) or (state == "idle" and self._idles):
            return
        wait.told, who = (
            state,
            f"the {self._kind} with pid {heartbeat.pid} on {heartbeat.host} ({work})",
        )
        if state == "idle":
            self._say(f"Waiting for {now - wait.since:.0f} s for {who}, which uses no CPU")
        else:
            fate = f"it is replaced after {self._seconds:g} s of that"
            self._say(f"Waiting for {who}, which has no heartbeat and uses no CPU; {fate}")
