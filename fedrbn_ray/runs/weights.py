"""A state as a safetensors file: `shared/<tensor>`, and `user<N>/<tensor>` for every user."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from fedrbn_ray.config.schema import Settings
from fedrbn_ray.federated.state import State
from fedrbn_ray.methods.base import drawn
from fedrbn_ray.models.arrays import Arrays
from fedrbn_ray.runs.migrations import completed
from fedrbn_ray.runs.tensor_files import load_tensors, save_tensors
from fedrbn_ray.utils.errors import InputError
from fedrbn_ray.utils.paths import without_paths
from fedrbn_ray.utils.plugins import is_reference

_VERSION = 1


def write_weights(path: Path, state: State, settings: Settings) -> None:
    owners = {"shared": state.shared} | {f"user{k}": own for k, own in state.local.items()}
    tensors = {f"{who}/{name}": a for who, arrays in owners.items() for name, a in arrays.items()}
    about: dict[str, Any] = {"format_version": _VERSION, "round": state.round}
    about["settings"] = without_paths(settings.model_dump())
    if is_reference(settings.method):  # It may have chosen the users itself.
        about["trained"] = sorted(state.trained)
    # One key, since safetensors writes several in a random order and the bytes would differ.
    save_tensors(path, tensors, {"fedrbn": json.dumps(about)})


def read_weights(
    content: bytes, path: str, settings: Settings, users: int, unseen: int = 0
) -> State:
    owners: dict[str, Arrays] = defaultdict(dict)
    try:
        for key, array in load_tensors(content).items():
            owner, name = key.split("/", 1)
            owners[owner][name] = array
        # The library gives the metadata of a file, but not of bytes.
        header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        about = json.loads(header["__metadata__"]["fedrbn"])
        round_, its = about["round"], without_paths(completed(about["settings"]))
    except (SafetensorError, KeyError, ValueError):
        raise InputError(f"{path} is damaged") from None
    ours = settings.model_dump(mode="json", exclude={"data", "partition"})  # These two may move.
    for key, value in without_paths(ours).items():
        if its.get(key) != value:
            raise InputError(f"{path} is another trial's: its {key} is {its.get(key)}, not {value}")
    by_draw = (k for r in range(round_) for k in drawn(settings, users, r + 1))
    trained = frozenset(about.get("trained") or by_draw)
    local = {k: owners[f"user{k}"] for k in range(users + unseen)}
    return State(round_, owners["shared"], local, trained=trained)
