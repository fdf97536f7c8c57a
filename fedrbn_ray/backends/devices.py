"""Setting a process up to compute: its device, the record of it, and its allocator."""

import ctypes
import os
import platform

import torch

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def use_device(cuda: bool) -> torch.device:
    if not (cuda and torch.cuda.is_available()):
        return torch.device("cpu")
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    return torch.device("cuda")


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name()
    # The instruction set picks the kernels, and so the last bits of a result.
    return f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"


def keep_freed_memory() -> None:
    """glibc would hand back every step's large tensors, and then fault on each page again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
