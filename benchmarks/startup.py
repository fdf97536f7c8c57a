"""How long a toy run keeps a researcher waiting, against importing the libraries alone."""

import argparse
import contextlib
import io
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import numpy as np

from fedrbn_ray import api

TOY: dict[str, Any] = {"backend": "local", "rounds": 2, "users_per_domain": 2}
TOY |= {"max_train": 32, "max_val": 8, "max_test": 8}


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        work()
    return time.perf_counter() - start


def _python(*arguments: str) -> None:
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.startup", description=__doc__)
    parser.add_argument("--turns", type=int, default=5, help="default: 5")
    parser.add_argument("--domains", type=int, help="of 40 random images (default: built-in data)")
    arguments = parser.parse_args()
    turns = []
    with tempfile.TemporaryDirectory() as folder:
        for domain in range(arguments.domains or 0):
            images = np.random.default_rng(domain).random((40, 28, 28))
            np.savez(f"{folder}/{domain}.npz", images=images, labels=np.arange(40) % 2)
        toy: dict[str, Any] = TOY | {"data": folder if arguments.domains else "builtin"}
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in toy.items()]
        # The first turn fills the caches, and has this process's first call.
        for turn in range(1 + arguments.turns):
            imports = _seconds(partial(_python, "-c", "import torch, torchvision, pandas"))
            out = f"--out={folder}/command{turn}"
            command = _seconds(partial(_python, "-m", "fedrbn_ray.train", *flags, out))
            call = _seconds(partial(api.train, out=f"{folder}/call{turn}", **toy))
            turns.append((imports, command, command / imports, call))
    names = ["imports, s", "the command, s", "the command over the imports", "a later call, s"]
    for name, values in zip(names, zip(*turns[1:], strict=True), strict=True):
        print(f"{name}: {median(values):.2f} ({min(values):.2f} to {max(values):.2f})")


if __name__ == "__main__":
    main()
