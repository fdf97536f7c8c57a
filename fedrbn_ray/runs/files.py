"""The files that the command keeps changing: in a local folder, which a bucket gets a copy of."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fedrbn_ray.runs.layout import MANIFEST
from fedrbn_ray.runs.store import Folder, Store, storage_errors

Row = dict[str, Any]


def whole_lines(content: bytes) -> bytes:
    """Drops the last line if it is only half written."""
    return content[: content.rfind(b"\n") + 1]


def json_lines(rows: Iterable[Row]) -> bytes:
    return "".join(f"{json.dumps(row)}\n" for row in rows).encode()


class RunFiles:
    """`path` is the store's own folder, or else a scratch folder, since a bucket cannot append."""

    def __init__(self, store: Store, path: Path) -> None:
        self.store, self.path, self._local = store, path, Folder(path)
        self.unsent: set[str] = set()

    def write(self, name: str, content: bytes) -> None:
        self._local.write(name, content)
        self.changed(name)

    def append(self, name: str, content: bytes, sync: bool = False) -> None:
        path = self.path / name
        with storage_errors("write", path), path.open("ab") as file:
            file.write(content)
            file.flush()
            if sync:
                os.fsync(file.fileno())
        self.changed(name)

    def changed(self, name: str) -> None:
        """Notes a file or a folder for the next `send_changes`."""
        if self.store != self._local:
            self.unsent.add(name)

    def send_changes(self) -> None:
        """Sends the manifest last, since it may say that a trial was stopped after its rounds."""
        for name in sorted(self.unsent.copy(), key=MANIFEST.__eq__):
            self.unsent.discard(name)  # First, since it may change again during the upload.
            try:
                self.send(name)
            except BaseException:
                self.unsent.add(name)
                raise

    def send(self, name: str) -> None:
        if self.store == self._local:
            return
        if (path := self.path / name).is_dir():
            for each in path.iterdir():
                self.send(f"{name}/{each.name}")
        elif path.exists():
            self.store.write(name, path.read_bytes())
