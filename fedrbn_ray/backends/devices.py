"""A client's device, and the record of it."""

import os
import platform

import torch


def use_device(cuda: bool) -> torch.device:
    if not (cuda and torch.cuda.is_available()):
        return torch.device("cpu")
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True, warn_only=True)
    return torch.device("cuda")


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name()
    # The instruction set picks the kernels, and so the last bits of a result.
    return f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
