"""The files that the command writes: in a local folder, and mirrored to a bucket if need be."""

import csv
import io
import os
import re
from collections.abc import Container, Iterable
from pathlib import Path
from typing import Any

from fedrbn_ray.config.schema import OWN
from fedrbn_ray.federated.reports import SERVER
from fedrbn_ray.runs.layout import COLUMNS, MANIFEST
from fedrbn_ray.runs.store import Folder, Store, storage_errors
from fedrbn_ray.utils.errors import InputError
from fedrbn_ray.utils.paths import ShortPaths
from fedrbn_ray.utils.text import from_cell, to_cell

Row = dict[str, Any]
_METHODS_OWN = re.compile(rf"{re.escape(OWN)}.+|{re.escape(SERVER)}.+|.+_loss")


def csv_bytes(columns: Iterable[str], rows: Iterable[Row], header: bool = True) -> bytes:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(columns), lineterminator="\n")
    if header:
        writer.writeheader()
    writer.writerows(
        {key: to_cell(v) for key, v in row.items() if v == v} for row in rows
    )  # No NaN.
    return text.getvalue().encode()


def whole_lines(content: bytes) -> bytes:
    """The last one may be half written."""
    return content[: content.rfind(b"\n") + 1]


def csv_rows(content: bytes) -> list[Row]:
    """As text, so that no number changes."""
    rows = csv.DictReader(io.StringIO(whole_lines(content).decode("utf-8-sig", "replace")))
    return [{key: from_cell(value) for key, value in row.items()} for row in rows]


class RunFiles:
    def __init__(
        self, path: Path, remote: Store | None, short: ShortPaths, metrics: set[str]
    ) -> None:
        self._short = short
        self._metrics = {kind + name for name in metrics for kind in ("", "val_", "unseen_")}
        self.path, self._local, self._remote = path, Folder(path), remote
        self._columns = {name: list(each) for name, each in COLUMNS.items()}  # Methods add some.
        self.store = remote or self._local
        self.lagging = False  # Whether uploads wait for `catch_up`.
        self._behind: set[str] = set()

    def write(self, name: str, content: bytes) -> None:
        self._local.write(name, content)
        self.upload(name)

    def write_rows(self, name: str, rows: Iterable[Row]) -> None:
        rows = [*map(self._short.within, rows)]
        self._columns[name] += self._new_columns(name, rows)
        self.write(name, csv_bytes(self._columns[name], rows))

    def append_rows(self, name: str, rows: list[Row]) -> None:
        if self._new_columns(name, rows):
            self.write_rows(name, [*self._rows(name), *rows])
            return
        path = self.path / name
        with storage_errors("write", path), path.open("ab") as file:
            file.write(csv_bytes(self._columns[name], map(self._short.within, rows), header=False))
            file.flush()
            os.fsync(file.fileno())
        self.upload(name)

    def read_rows(self, name: str, trials: Container[str]) -> list[Row]:
        rows = self._rows(name)
        known = all(
            _METHODS_OWN.fullmatch(str(key))
            for key in {*self._new_columns(name, rows)} - self._metrics
        )
        for row in rows:
            whole = known and None not in row.values() and row.get("round", "1").isdigit()
            if not (whole and row.get("trial", "") in trials):
                raise InputError(f"{self.store}/{name} is damaged, or was edited")
        return rows

    def upload(self, *names: str) -> None:
        """Those of the files, and of the files in these folders, that exist."""
        if self._remote and self.lagging:
            self._behind.update(names)
        elif self._remote:
            self._send(*names)

    @property
    def behind(self) -> bool:
        return bool(self._behind)

    def catch_up(self) -> None:
        """The manifest last, since it says which trials the tables hold whole."""
        for name in sorted(self._behind.copy(), key=MANIFEST.__eq__):
            self._behind.discard(name)  # First, since it may change again during the upload.
            try:
                self._send(name)
            except BaseException:
                self._behind.add(name)
                raise

    def _send(self, *names: str) -> None:
        for name in names:
            if (path := self.path / name).is_dir():
                self._send(*(f"{name}/{each.name}" for each in path.iterdir()))
            elif path.exists():
                self.store.write(name, path.read_bytes())

    def download(self, *names: str) -> None:
        for name in names if self._remote else ():
            if (content := self.store.read(name)) is not None:
                self._local.write(name, content)

    def _rows(self, name: str) -> list[Row]:
        return csv_rows(self._local.read(name) or b"")

    def _new_columns(self, name: str, rows: Iterable[Row]) -> list[str]:
        keys = dict.fromkeys(key for row in rows for key in row)
        return [key for key in keys if key not in self._columns[name]]
