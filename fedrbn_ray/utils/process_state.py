"""The state that all code in a process shares: global generators, torch's switches and signals."""

import random
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch

from fedrbn_ray.utils.randomness import stream_seed
from fedrbn_ray.utils.torch_switches import default_switches


def seed_globals(seed: int, purpose: str, *place: int | str) -> None:
    """For the draws of a network or a method, which are handed no stream."""
    key = stream_seed(seed, purpose, *place)
    torch.default_generator.manual_seed(key)  # `torch.manual_seed` takes milliseconds.
    if torch.cuda.is_available():
        torch.cuda.manual_seed_all(key)
    np.random.seed(key % 2**32)
    random.seed(key)


@contextmanager
def signals_restored() -> Iterator[None]:
    handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            if handler is not None and signal.getsignal(number) is not handler:
                signal.signal(number, handler)


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def generators_restored() -> Iterator[None]:
    with ExitStack() as stack:
        gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
        stack.enter_context(torch.random.fork_rng(gpus))
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(random.setstate, random.getstate())
        yield


@contextmanager
def as_in_a_new_process() -> Iterator[None]:
    """A notebook's switches must not change a result, nor a run the notebook's later draws."""
    with generators_restored(), signals_restored(), default_switches():
        yield
