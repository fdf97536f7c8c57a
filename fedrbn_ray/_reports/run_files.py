"""The files that the command writes: in a local folder, and mirrored to a bucket if need be."""

import csv
import io
import os
import re
from collections.abc import Container, Iterable, Mapping
from pathlib import Path
from typing import Any

from fedrbn_ray._errors import InputError
from fedrbn_ray._settings.schema import OWN
from fedrbn_ray._storage.store import Folder, Store, storage_errors

Row = dict[str, Any]
_METHODS_OWN = re.compile(rf"{re.escape(OWN)}.+|.+_loss")


class RunFiles:
    def __init__(self, path: Path, remote: Store | None, columns: Mapping[str, list[str]]) -> None:
        """`columns` has those of each table. A method's own settings and losses add to them."""
        self.path, self._local, self._remote = path, Folder(path), remote
        self._columns = {name: list(each) for name, each in columns.items()}
        self.store = remote or self._local

    def write(self, name: str, content: bytes) -> None:
        self._local.write(name, content)
        self.upload(name)

    def write_rows(self, name: str, rows: Iterable[Row]) -> None:
        rows = list(rows)
        self._columns[name] += self._new_columns(name, rows)
        self.write(name, self._csv(name, rows, header=True))

    def append_rows(self, name: str, rows: list[Row]) -> None:
        if self._new_columns(name, rows):
            self.write_rows(name, [*self._rows(name), *rows])
            return
        path = self._local.path / name
        with storage_errors("write", path), path.open("ab") as file:
            file.write(self._csv(name, rows, header=False))
            file.flush()
            os.fsync(file.fileno())
        self.upload(name)

    def read_rows(self, name: str, trials: Container[str]) -> list[Row]:
        """As text, so that no number changes. A half-written last line is left out."""
        rows = self._rows(name)
        known = all(_METHODS_OWN.fullmatch(str(key)) for key in self._new_columns(name, rows))
        for row in rows:
            if not (
                known
                and None not in row.values()
                and row.get("trial", "") in trials
                and row.get("round", "1").isdigit()
            ):
                raise InputError(f"{self.store}/{name} is damaged, or was edited")
        return rows

    def upload(self, *names: str) -> None:
        """Those of the files, and of the files in these folders, that exist."""
        for name in names if self._remote else ():
            path = self._local.path / name
            if path.is_dir():
                self.upload(*(f"{name}/{each.name}" for each in path.iterdir()))
            elif path.exists():
                self.store.write(name, path.read_bytes())

    def download(self, *names: str) -> None:
        for name in names if self._remote else ():
            if (content := self.store.read(name)) is not None:
                self._local.write(name, content)

    def _rows(self, name: str) -> list[Row]:
        content = self._local.read(name) or b""
        text = content[: content.rfind(b"\n") + 1].decode(errors="replace")
        return list(csv.DictReader(io.StringIO(text)))

    def _new_columns(self, name: str, rows: Iterable[Row]) -> list[str]:
        keys = dict.fromkeys(key for row in rows for key in row)
        return [key for key in keys if key not in self._columns[name]]

    def _csv(self, name: str, rows: Iterable[Row], header: bool) -> bytes:
        text = io.StringIO()
        writer = csv.DictWriter(text, self._columns[name], lineterminator="\n")
        if header:
            writer.writeheader()
        writer.writerows(rows)
        return text.getvalue().encode()
