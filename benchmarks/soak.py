"""One sweep, struck by every kind of fault at seeded moments, against the same sweep left alone."""

import argparse
import contextlib
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple, TypeVar

import psutil

from fedrbn_ray import load_results

_SWEEP = [
    *(sys.executable, "-m", "fedrbn_ray.tune", "--space", "lambda", "--rounds", "24"),
    *("--users-per-domain", "2", "--max-train", "128", "--max-val", "32", "--max-test", "64"),
    *("--actors", "2", "--cpus-per-actor", "0.5", "--frozen-after", "6", "--resume"),
]
_T = TypeVar("_T")
_SECONDS_TO_END, _SECONDS_TO_SAY = 15, 180


class _Fault(NamedTuple):
    title: str  # Of the processes that it strikes. Every title contains the empty one.
    signal: signal.Signals
    line: str  # What the user is told. Nobody is left to tell of a power cut.
    ends: bool = False


_CLIENT, _DRIVER, _COMMAND = "ray::ClientActor.work", "Trainable.train", "fedrbn_ray.tune"
_FAULTS = {
    "a client is killed": _Fault(_CLIENT, signal.SIGKILL, "a client actor died"),
    "a client freezes": _Fault(_CLIENT, signal.SIGSTOP, "a client actor froze"),
    "a driver is killed": _Fault(_DRIVER, signal.SIGKILL, "its driver died"),
    "a driver freezes": _Fault(_DRIVER, signal.SIGSTOP, "its driver froze"),
    "the command is killed": _Fault(_COMMAND, signal.SIGKILL, "the command was killed", True),
    "the terminal hangs up": _Fault(_COMMAND, signal.SIGHUP, "terminated", True),
    "the raylet is killed": _Fault("raylet/raylet", signal.SIGKILL, "raylet died", True),
    "everything is killed": _Fault("", signal.SIGKILL, "", True),
}


def _lives(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Sweep:
    def __init__(self, out: Path) -> None:
        self.out = out
        self.start()

    def start(self) -> None:
        with self.out.with_suffix(".log").open("a") as log:
            self._process = subprocess.Popen([*_SWEEP, "--out", self.out], stdout=log, stderr=log)

    def rounds(self) -> int:
        path = self.out / "rounds.csv"
        return path.read_bytes().count(b"\n") if path.exists() else 0

    def half_written(self) -> set[Path]:
        return set(self.out.glob("trials/*/checkpoints/.*"))

    def wait_until(self, condition: Callable[[], _T], pause: float = 0.02) -> _T:
        while not (found := condition()):
            if self._process.poll() is not None:
                raise SystemExit(f"{self.log()[-3000:]}\nThe sweep ended before all faults came.")
            time.sleep(pause)
        return found

    def processes(self, title: str) -> list[psutil.Process]:
        root, found = psutil.Process(self._process.pid), []
        for process in (root, *root.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [process] if title in " ".join(process.cmdline()) else []
        return found

    def says(self, line: str, after: int) -> bool:
        deadline = time.monotonic() + _SECONDS_TO_SAY
        while not (said := line in self.log()[after:]) and time.monotonic() < deadline:
            time.sleep(0.1)
        return said

    def survivors(self, family: list[psutil.Process]) -> int:
        self._process.wait()
        deadline = time.monotonic() + _SECONDS_TO_END
        while any(map(_lives, family)) and time.monotonic() < deadline:
            time.sleep(0.1)
        return sum(map(_lives, family))

    def finish(self) -> int:
        """Returns the processes that outlive it."""
        family: set[psutil.Process] = set()
        while self._process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                family.update(self.processes(""))
            time.sleep(1)
        if self._process.returncode:
            raise SystemExit(f"{self.log()[-3000:]}\nThe sweep failed.")
        return self.survivors([*family])

    def log(self) -> str:
        return self.out.with_suffix(".log").read_text()


def _strike(sweep: Sweep, fault: _Fault, rng: random.Random) -> Counter[str]:
    target = sweep.rounds() + rng.randint(2, 4)
    sweep.wait_until(lambda: sweep.rounds() >= target)
    victims = sweep.wait_until(lambda: sweep.processes(fault.title))
    family, told, stale = sweep.processes(""), len(sweep.log()), sweep.half_written()
    if fault.title in (_DRIVER, "") and fault.signal == signal.SIGKILL and rng.random() < 0.5:
        sweep.wait_until(lambda: sweep.half_written() - stale, pause=0.0002)
    # The drivers are young.
    for victim in sorted(victims, key=lambda each: -each.pid)[: 1 if fault.title else None]:
        with contextlib.suppress(psutil.NoSuchProcess):
            victim.send_signal(fault.signal)
    seen = Counter({"within a checkpoint's write": bool(sweep.half_written() - stale)})
    if fault.ends:
        seen["processes that outlived an ending"] = sweep.survivors(family)
    seen["faults without a line"] = not sweep.says(fault.line, told)
    if fault.ends:
        sweep.start()
    return seen


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--kills", type=int, default=16, help="faults; default: 16")
    parser.add_argument("--seed", type=int, default=0, help="default: 0")
    arguments = parser.parse_args()
    rng = random.Random(arguments.seed)
    faults = list(islice(cycle(_FAULTS), arguments.kills))
    rng.shuffle(faults)
    with tempfile.TemporaryDirectory() as folder:
        calm, seen = Sweep(Path(folder, "calm")), Counter[str]()
        left = calm.finish()
        rough = Sweep(Path(folder, "rough"))
        for name in faults:
            seen.update(now := _strike(rough, _FAULTS[name], rng))
            print(f"After {rough.rounds() - 1} rounds, {name}", *+now, sep="; ", flush=True)
        left += rough.finish()
        next(rough.out.glob("trials/*/model.safetensors")).unlink()
        told = len(rough.log())
        rough.start()
        seen["processes that outlived an ending"] += left + rough.finish()
        seen["faults without a line"] += not rough.says("is gone", told)
        print("After the end, a trial's weights are deleted")
        weights = [path.relative_to(calm.out) for path in calm.out.glob("trials/*/*.safetensors")]
        same = sum((calm.out / w).read_bytes() == (rough.out / w).read_bytes() for w in weights)
        equal = load_results(calm.out).equals(load_results(rough.out))
    print(*(f"{count:d} {what}" for what, count in seen.items()), sep="\n")
    print(f"results.csv is {'the same' if equal else 'DIFFERENT'}.")
    print(f"{same} of {len(weights)} weight files are the same, byte for byte.")
    flaws = seen["processes that outlived an ending"] + seen["faults without a line"]
    sys.exit(0 if equal and same == len(weights) and not flaws else 1)


if __name__ == "__main__":
    main()
