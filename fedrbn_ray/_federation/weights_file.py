"""A state as a safetensors file: `shared/<tensor>`, and `user<N>/<tensor>` for every user."""

import json

import safetensors.numpy

from fedrbn_ray._federation.server import State
from fedrbn_ray._records import FORMAT_VERSION
from fedrbn_ray._settings.schema import Settings


def weights_file(state: State, settings: Settings) -> bytes:
    owners = {"shared": state.shared} | {f"user{k}": own for k, own in state.local.items()}
    tensors = {
        f"{owner}/{name}": array
        for owner, arrays in owners.items()
        for name, array in arrays.items()
    }
    about = {
        "format_version": FORMAT_VERSION,
        "round": state.round,
        "settings": settings.model_dump(),
    }
    # One key, since safetensors writes several in a random order and the bytes would differ.
    return safetensors.numpy.save(tensors, {"fedrbn": json.dumps(about)})
