"""A machine's devices: setting a process up, and describing them for a bug report."""

import ctypes
import platform
import shutil
import tempfile
from importlib.metadata import distributions
from pathlib import Path

import psutil
import torch

from fedrbn_ray.backends.gpus import gpu_count
from fedrbn_ray.utils.limits import usable_cpus, usable_memory
from fedrbn_ray.utils.source import source_digest

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name()
    # The model and the instruction set pick the kernels, and so the last bits of a result.
    model = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    return f"{model} {torch.backends.cpu.get_cpu_capability()}"


def keep_freed_memory() -> None:
    """glibc would hand back every step's large tensors, and then fault on each page again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


_PACKAGES = ("fedrbn-ray", "ray", "torch", "torchvision", "numpy")


def _gb(size: int) -> str:
    return f"{size / 1e9:,.1f} GB"


def devices() -> list[torch.device]:
    return [
        torch.device("cpu"),
        *(torch.device("cuda", index) for index in range(gpu_count())),
    ]


def describe_machine() -> dict[str, str]:
    import resource  # Windows has none.

    versions = [f"{n} {each.version}" for n in _PACKAGES for each in [*distributions(name=n)][:1]]
    memory, cpus = psutil.virtual_memory(), f"{usable_cpus()} of {psutil.cpu_count()}"
    # Ray's object store lies in the first, and spills to the second.
    folders = [path for path in ("/dev/shm", tempfile.gettempdir()) if Path(path).is_dir()]
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    usable = _gb(usable_memory())
    facts = {
        "System": f"{platform.platform()}, Python {platform.python_version()}",
        "Software": f"{', '.join(versions)}; source {source_digest()}",
        "CPU": f"{device_name(torch.device('cpu'))}, {cpus} cores usable",
        "Memory": f"{usable} of {_gb(memory.total)} usable, {_gb(memory.available)} free",
        "Disk": ", ".join(
            f"{_gb(shutil.disk_usage(path).free)} free in {path}" for path in folders
        ),
        "Limits": f"{files:,} open files",
        "CUDA": f"{torch.version.cuda}" if torch.version.cuda else "not in this build of torch",
    }
    if torch.version.cuda and not torch.cuda.is_available():
        facts["CUDA"] += " in torch, but it finds no device"
    for gpu in devices()[1:]:
        its = torch.cuda.get_device_properties(gpu)
        facts[str(gpu)] = f"{its.name}, {_gb(its.total_memory)}, capability {its.major}.{its.minor}"
    return facts
