"""A trial's result.json. It is written last, so a trial has finished exactly if it has one."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import safetensors

from fedrbn_ray.runs.files import Row
from fedrbn_ray.utils.paths import ShortPaths


@dataclass(frozen=True, kw_only=True)
class Result:
    settings: dict[str, Any]
    fingerprint: str  # Of the data.
    code: dict[str, str]  # The digest of each part that is the user's own.
    packages: dict[str, str]
    actors: list[dict[str, Any]]
    weights: str  # The tested model's `weights_digest`, by which an attack names it.
    files: dict[str, str]  # The `file_digest` of each file that belongs to this result.
    scores: list[Row]  # A row for each test-time BN.
    users: list[Row]  # A row for each test-time BN and user.

    def to_bytes(self) -> bytes:
        return json.dumps(vars(self)).encode()

    def of_bn(self, test_bn: str | None) -> Row | None:
        return next((row for row in self.scores if row["test_bn"] == test_bn), None)

    def answers(self, entry: Mapping[str, Any]) -> bool:
        """Returns whether this is all that a trial's entry in the manifest asks for."""
        tested = all(self.of_bn(point["test_bn"]) for point in entry["points"])
        return tested and self.settings["rounds"] == entry["settings"]["rounds"]

    def is_whole(self, trial: str, entry: Mapping[str, Any]) -> bool:
        """Returns whether it has that trial's scores, and those of each of its users."""
        users = range(entry["users"] + entry["unseen_users"])
        wanted = [(trial, row["test_bn"], user) for row in self.scores for user in users]
        found = [(row["trial"], row["test_bn"], row["user"]) for row in self.users]
        numbers = [self.settings["rounds"], *(row[n] for row in self.scores for n in ("ra", "sa"))]
        return bool(found) and found == wanted and all(isinstance(n, int | float) for n in numbers)

    def described(self, entry: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the trial's entry as it was when this result was made."""
        rounds, code = {"rounds": self.settings["rounds"]}, entry.get("code", {})
        short = ShortPaths(code)
        return {key: value for key, value in entry.items() if key not in ("cause", "traceback")} | {
            "status": "finished",
            "settings": entry["settings"] | rounds,
            "points": [each | {"settings": each["settings"] | rounds} for each in entry["points"]],
            "code": {name: self.code.get(short(name), digest) for name, digest in code.items()},
            "packages": self.packages,
            "actors": self.actors,
        }


def code_without_paths(code: Mapping[str, str]) -> dict[str, str]:
    short = ShortPaths(code)
    return {short(name): digest for name, digest in code.items()}


def file_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def weights_digest(content: bytes) -> str:
    """Returns a digest of a safetensors file's tensors, whatever settings it notes beside them."""
    digest = hashlib.sha256()
    for name, tensor in sorted(safetensors.deserialize(content)):  # type: ignore[no-untyped-call]
        digest.update(f"{name}{tensor['dtype']}{tensor['shape']}".encode())
        digest.update(tensor["data"])
    return digest.hexdigest()
