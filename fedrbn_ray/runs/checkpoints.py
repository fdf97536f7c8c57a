"""A trial's checkpoints: when one is written, which are kept, and which one a restart takes."""

import time
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import torch

from fedrbn_ray.config.schema import Settings
from fedrbn_ray.federated.reports import RoundReport, Score
from fedrbn_ray.federated.training import Checkpoint
from fedrbn_ray.runs.background import WORK_PER_SAVE
from fedrbn_ray.runs.checkpoint_file import DamagedError, read_checkpoint, write_checkpoint
from fedrbn_ray.runs.layout import CHECKPOINT, CHECKPOINTS
from fedrbn_ray.runs.migrations import identity
from fedrbn_ray.runs.store import Store
from fedrbn_ray.utils.errors import StorageError
from fedrbn_ray.utils.files import PARTIAL
from fedrbn_ray.utils.paths import ShortPaths, without_paths
from fedrbn_ray.utils.source import source_digest


def release() -> str:
    """How each entry of `trained_with` starts."""
    ours = f"fedrbn-ray {version('fedrbn-ray')} (source {source_digest()})"
    return f"{ours} and torch {torch.__version__} on "


class Checkpoints:
    def __init__(
        self, store: Store, folder: str, settings: Settings, fingerprint: str, tested: int = 0
    ) -> None:
        """The checkpoint after `tested` rounds is that of a result, and stays while that does."""
        self._tested = tested
        self._store, self._folder = store, f"{folder}/{CHECKPOINTS}"
        self._settings = without_paths(settings.model_dump(mode="json"))
        self._fingerprint = fingerprint
        self._newest: str | None = None
        self._due = 0.0
        # The releases and devices that trained the rounds so far.
        self.trained_with: set[str] = set()
        self.reports: list[RoundReport] = []  # Of those rounds, which a bucket's table may lack.

    def load(self, notify: Callable[[str], None]) -> Checkpoint | None:
        """The newest whole checkpoint, if there is one."""
        names = filter(None, map(CHECKPOINT.fullmatch, self._store.names(self._folder)))
        for round_, name in sorted(((int(name[1]), name[0]) for name in names), reverse=True):
            if round_ > self._settings["rounds"]:  # Of an extension that was called off.
                continue
            try:
                saved, about = read_checkpoint(self._store.read(f"{self._folder}/{name}") or b"")
            except DamagedError:
                notify(f"the checkpoint of round {round_} is damaged, and was passed over")
                continue
            ours = identity(self._settings), self._fingerprint
            if (identity(about["settings"]), about["fingerprint"]) != ours:
                raise StorageError(f"{self._store}/{self._folder}/{name} is another trial's")
            self._newest, self.trained_with = (
                name,
                {*map(ShortPaths(about["settings"].values()), about["trained_with"])},
            )
            self.reports = [
                RoundReport(**each | {"val": each["val"] and Score(*each["val"])})
                for each in about.get("reports", [])
            ]
            return saved
        return None

    def save(self, checkpoint: Checkpoint, final: bool) -> None:
        """Keeps the one before, unless the trial has ended. May skip one that is not `final`."""
        start, round_ = time.monotonic(), checkpoint.last.round
        name = f"round-{round_:06}.safetensors"
        if not round_ or (not final and (start < self._due or name == self._newest)):
            return
        about: dict[str, Any] = {"settings": self._settings, "fingerprint": self._fingerprint}
        about["trained_with"] = sorted(self.trained_with)
        about["reports"] = [vars(report) for report in self.reports]
        with self._store.writing(f"{self._folder}/{name}") as path:
            write_checkpoint(path, checkpoint, about)
        for other in set(self._store.names(self._folder)) - {name, None if final else self._newest}:
            # A killed writer leaves a partial file, ours or safetensors'.
            kept = (found := CHECKPOINT.fullmatch(other)) and (
                int(found[1]) > self._settings["rounds"]
                or (int(found[1]) == self._tested and not final)
            )
            if (found and not kept) or other.startswith((PARTIAL, ".tmp")):
                self._store.delete(f"{self._folder}/{other}")
        end = time.monotonic()
        self._newest, self._due = name, end + WORK_PER_SAVE * (end - start)
