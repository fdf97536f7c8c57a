"""The instruments: a command's time and peak memory, and the machine's matrix-product rate."""

import contextlib
import subprocess
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

ROOT = Path(__file__).parents[1]


class Measured(NamedTuple):
    seconds: float
    peak_bytes: int


def measure(command: Sequence[object], log: Path) -> Measured:
    ended = threading.Event()
    with log.open("w") as file, ThreadPoolExecutor() as pool:
        start = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), cwd=ROOT, stdout=file, stderr=file)
        peak = pool.submit(_peak_bytes, psutil.Process(process.pid), ended)
        try:
            status, seconds = process.wait(), time.perf_counter() - start
        finally:
            ended.set()
    if status:
        raise SystemExit(f"{log.read_text()[-3000:]}\nfailed: {' '.join(map(str, command))}")
    return Measured(seconds, peak.result())


def _peak_bytes(process: psutil.Process, ended: threading.Event) -> int:
    peak = highest = 0
    while not ended.wait(0.25):
        with contextlib.suppress(psutil.Error):  # One of them has just ended.
            family = [process, *process.children(recursive=True)]
            # PSS walks every page, which would slow the run, so it is read only at a new high.
            resident = sum(each.memory_info().rss for each in family)
            if resident > 1.005 * highest:
                peak, highest = max(peak, _proportional_bytes(family)), resident
    return peak


def _proportional_bytes(family: list[psutil.Process]) -> int:
    """The proportional set size (PSS), in which a shared page counts once. Without it, RSS."""
    own, *sizes = (each.memory_full_info() for each in (psutil.Process(), *family))
    # This process has PyTorch's libraries open too, and would take its share of them away.
    shared = getattr(own, "pss", own.uss) - own.uss
    return int(shared + sum(getattr(size, "pss", size.rss) for size in sizes))


def matrix_product_rate(device: str) -> float:
    """MACs a second in float32, on every core: the best of ten large products."""
    side = 8192 if device == "cuda" else 2048
    a, b, out = torch.rand(3, side, side, device=device)
    times = []
    for _ in range(10):
        start = time.perf_counter()
        torch.mm(a, b, out=out)[0, 0].item()  # Reading a value waits for the device.
        times.append(time.perf_counter() - start)
    return side**3 / min(times)
