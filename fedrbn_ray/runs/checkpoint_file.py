"""A trial between two rounds as a safetensors file, whose format docs/run-folder.md describes."""

import json
import zlib
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError

from fedrbn_ray.federated.reports import Score
from fedrbn_ray.federated.state import State
from fedrbn_ray.federated.training import Checkpoint
from fedrbn_ray.models.arrays import Arrays
from fedrbn_ray.runs.tensor_files import load_tensors, save_tensors
from fedrbn_ray.utils.errors import StorageError

CHECKPOINT_VERSION = 1


class DamagedError(Exception):
    """The file is cut short, or fails its checksum."""


def _crc(tensors: Arrays) -> int:
    crc = 0
    for name, array in sorted(tensors.items()):
        crc = zlib.crc32(f"{name}{array.dtype}{array.shape}".encode(), crc)
        crc = zlib.crc32(array.reshape(-1).view(np.uint8).data, crc)
    return crc


def _pack(prefix: str, state: State) -> Arrays:
    users = [state.local[user] for user in range(len(state.local))]
    tensors = {f"shared/{name}": array for name, array in state.shared.items()}
    tensors |= {f"local/{name}": np.stack([own[name] for own in users]) for name in users[0]}
    for user, kept in state.kept.items():
        tensors |= {f"kept/{user}/{name}": array for name, array in kept.items()}
    tensors |= {f"server/{name}": array for name, array in state.server_kept.items()}
    tensors |= {f"moments/{name}": array for name, array in state.moments.items()}
    tensors |= {f"work/{name}": np.array(count) for name, count in state.work.items()}
    tensors |= {} if state.alpha is None else {"alpha": state.alpha}
    for name in sorted({name for own in state.losses.values() for name in own}):
        losses = [state.losses.get(user, {}).get(name, np.nan) for user in range(len(users))]
        tensors[f"losses/{name}"] = np.array(losses)
    tensors |= _pack("average", state.average) if state.average else {}
    tensors["trained"] = np.array([user in state.trained for user in range(len(users))])
    return {f"{prefix}/{name}": np.asarray(array, order="C") for name, array in tensors.items()}


def _unpack(prefix: str, round_: int, tensors: Arrays) -> State:
    def under(folder: str) -> Arrays:
        start = f"{prefix}/{folder}/"
        return {k.removeprefix(start): a for k, a in tensors.items() if k.startswith(start)}

    trained, stacks = tensors[f"{prefix}/trained"], under("local")
    local = {k: {name: a[k, ...] for name, a in stacks.items()} for k in range(len(trained))}
    kept: dict[int, Arrays] = {}
    for key, array in under("kept").items():
        user, name = key.split("/", 1)
        kept.setdefault(int(user), {})[name] = array
    losses: dict[int, dict[str, float]] = {}
    for name, array in under("losses").items():
        for k in np.flatnonzero(np.isfinite(array)).tolist():
            losses.setdefault(k, {})[name] = float(array[k])
    have_trained = frozenset(np.flatnonzero(trained).tolist())
    work = Counter({name: int(count) for name, count in under("work").items()})
    server = under("server"), tensors.get(f"{prefix}/alpha"), work, under("moments")
    average = _unpack(f"{prefix}/average", round_, tensors) if under("average") else None
    return State(round_, under("shared"), local, kept, have_trained, losses, *server, average)


def write_checkpoint(path: Path, checkpoint: Checkpoint, about: dict[str, Any]) -> None:
    last, best = checkpoint.last, checkpoint.best
    about = about | {"version": CHECKPOINT_VERSION, "round": last.round}
    about |= {"val": checkpoint.last_val, "best_round": best and best.round}
    about |= {"best_val": checkpoint.best_val}
    tensors = _pack("last", last)
    if best and best.round != last.round:
        tensors |= _pack("best", best)
    about["order"] = list(tensors)  # The file has its own, and a hook's result may depend on it.
    tensors["about"] = np.frombuffer(json.dumps(about).encode(), np.uint8)
    save_tensors(path, tensors | {"crc32": np.array(_crc(tensors))})


def read_checkpoint(content: bytes) -> tuple[Checkpoint, dict[str, Any]]:
    try:
        tensors = load_tensors(content)
        about = json.loads(tensors["about"].tobytes())
        crc, version = tensors.pop("crc32"), about["version"]
    except (SafetensorError, KeyError, TypeError, ValueError):
        raise DamagedError from None
    if crc != _crc(tensors):
        raise DamagedError
    if version > CHECKPOINT_VERSION:
        raise StorageError(f"a checkpoint has version {version}, which needs a newer fedrbn-ray")
    tensors = {name: tensors[name] for name in about.get("order", tensors)}
    last, best = _unpack("last", about["round"], tensors), None
    if about["best_round"] == last.round:
        best = last.model()
    elif about["best_round"] is not None:
        best = _unpack("best", about["best_round"], tensors)
    last_val, best_val = (about[key] and Score(*about[key]) for key in ("val", "best_val"))
    return Checkpoint(last, last_val, best, best_val), about
