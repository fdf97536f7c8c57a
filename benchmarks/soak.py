"""One sweep, killed at seeded random moments, against the same sweep left alone."""

import argparse
import contextlib
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import psutil

from fedrbn_ray import load_results

_SWEEP = [
    *(sys.executable, "-m", "fedrbn_ray.tune", "--space", "lambda", "--rounds", "24"),
    *("--users-per-domain", "2", "--max-train", "128", "--max-val", "32", "--max-test", "64"),
    *("--actors", "2", "--cpus-per-actor", "0.5", "--resume"),
]
# What is killed, by the title that Ray gives its processes. Every title contains the empty one.
_VICTIMS = {"a client": "ray::ClientActor", "a driver": "Trainable", "everything": ""}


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

    def half_written(self) -> list[Path]:
        return list(self.out.glob("trials/*/checkpoints/.*"))

    def wait_until(self, condition: Callable[[], object], pause: float = 0.02) -> None:
        while not condition():
            if self._process.poll() is not None:
                raise SystemExit(f"{self._log()}\nThe sweep ended before all kills were made.")
            time.sleep(pause)

    def processes(self, title: str) -> list[psutil.Process]:
        root, found = psutil.Process(self._process.pid), []
        for process in (root, *root.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [process] if title in " ".join(process.cmdline()) else []
        return found

    def kill(self, processes: list[psutil.Process]) -> None:
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        if self._process.pid in [process.pid for process in processes]:
            self._process.wait()
            self.start()

    def finish(self) -> None:
        if self._process.wait():
            raise SystemExit(f"{self._log()}\nThe sweep failed.")

    def _log(self) -> str:
        return self.out.with_suffix(".log").read_text()[-3000:]


def _strike(sweep: Sweep, rng: random.Random) -> str:
    target = sweep.rounds() + rng.randint(1, 4)
    sweep.wait_until(lambda: sweep.rounds() >= target)
    victim = rng.choice(list(_VICTIMS))
    sweep.wait_until(lambda: sweep.processes(_VICTIMS[victim]))
    processes = sweep.processes(_VICTIMS[victim])
    if victim == "a client":
        processes = [rng.choice(processes)]
    if victim == "a client" or rng.random() < 0.5:
        time.sleep(rng.uniform(0, 0.3))
        sweep.kill(processes)
        return victim
    stale = set(sweep.half_written())
    sweep.wait_until(lambda: set(sweep.half_written()) - stale, pause=0.0002)
    sweep.kill(sorted(processes, key=lambda process: -process.pid))  # The drivers are young.
    return victim + (", while it wrote a checkpoint" if set(sweep.half_written()) - stale else "")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--kills", type=int, default=20, help="default: 20")
    parser.add_argument("--seed", type=int, default=0, help="default: 0")
    arguments = parser.parse_args()
    rng = random.Random(arguments.seed)
    with tempfile.TemporaryDirectory() as folder:
        calm = Sweep(Path(folder, "calm"))
        calm.finish()
        rough, kills = Sweep(Path(folder, "rough")), Counter[str]()
        for number in range(1, arguments.kills + 1):
            kills[victim := _strike(rough, rng)] += 1
            print(f"Kill {number}, after {rough.rounds() - 1} rounds: {victim}", flush=True)
        rough.finish()
        weights = [path.relative_to(calm.out) for path in calm.out.glob("trials/*/*.safetensors")]
        same = sum((calm.out / w).read_bytes() == (rough.out / w).read_bytes() for w in weights)
        equal = load_results(calm.out).equals(load_results(rough.out))
    print(*(f"{count} × {victim}" for victim, count in sorted(kills.items())), sep="\n")
    print(f"results.csv is {'the same' if equal else 'DIFFERENT'}.")
    print(f"{same} of {len(weights)} weight files are the same, byte for byte.")
    sys.exit(0 if equal and same == len(weights) else 1)


if __name__ == "__main__":
    main()
