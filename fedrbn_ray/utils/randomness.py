"""Random streams keyed by (seed, purpose, user, round).

No stream depends on what ran before it, so neither the grouping of users into actors nor a
repeated piece of work can change a draw.
"""

import hashlib

import numpy as np


def stream_seed(seed: int, purpose: str, *place: int | str) -> int:
    key = "/".join(map(str, (seed, purpose, *place)))
    digest = hashlib.sha256(key.encode(errors="backslashreplace")).digest()
    return int.from_bytes(digest[:8], "big") >> 1


def stream(seed: int, purpose: str, *place: int | str) -> np.random.Generator:
    return np.random.default_rng(stream_seed(seed, purpose, *place))
