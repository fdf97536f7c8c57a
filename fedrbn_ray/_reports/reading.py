"""Reading a run folder, finished or not."""

import io
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from fedrbn_ray._errors import InputError, StorageError
from fedrbn_ray._files import expanded
from fedrbn_ray._records import MANIFEST
from fedrbn_ray._reports.manifest import lacking_settings, parse_manifest
from fedrbn_ray._reports.run_files import RunFiles
from fedrbn_ray._reports.run_folder import EVALUATIONS, RESULTS, ROUNDS, USERS
from fedrbn_ray._storage.store import Folder, open_store
from fedrbn_ray._text import from_cell

# A domain or a folder may be called `007` or `NA`.
_TEXT = (
    "trial",
    "test_bn",
    "at_domains",
    "data",
    "domain",
    "notes",
    "test_samples",
    "warnings",
    "worst_of",
    "code",
)


def read_csv(path: Path, appended: bool = False) -> pd.DataFrame:
    """The last line of an `appended` file may be half written, and is then left out."""
    try:
        content = path.read_bytes()
        if appended:
            content = content[: content.rfind(b"\n") + 1]
        table = pd.read_csv(
            io.BytesIO(content),
            dtype=dict.fromkeys(_TEXT, "str"),
            keep_default_na=False,
            na_values=[""],
        )
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise InputError(f"{path} is damaged: {error}") from None
    for name in table.select_dtypes(["object", "string"]):
        table[name] = table[name].map(_name, na_action="ignore").astype(table[name].dtype)
    return table


def _name(cell: object) -> object:
    return from_cell(cell) if isinstance(cell, str) else cell


@dataclass(frozen=True, eq=False)
class Run:
    folder: Path
    manifest: dict[str, Any]
    results: pd.DataFrame

    @cached_property
    def rounds(self) -> pd.DataFrame:
        return self._table(ROUNDS, "round", "clean_loss", "val_ra", "val_sa")

    @cached_property
    def users(self) -> pd.DataFrame:
        return self._table(USERS, "test_bn", "user", "domain", "role", "ra", "sa")

    @cached_property
    def evaluations(self) -> pd.DataFrame:
        if not (self.folder / EVALUATIONS).exists():
            return pd.DataFrame(columns=["trial"])
        return self._table(
            EVALUATIONS,
            "test_bn",
            "epsilon",
            "ra",
            "sa",
            "worst_ra",
            "worst_of",
            "warnings",
            "code",
        )

    def _table(self, name: str, *columns: str) -> pd.DataFrame:
        return _checked(read_csv(self.folder / name, appended=True), self.folder / name, *columns)


def _checked(table: pd.DataFrame, path: Path, *columns: str) -> pd.DataFrame:
    for name in ("trial", *columns):
        if name not in table:
            raise InputError(f"{path} is damaged: it has no column {name}")
        if name not in (*_TEXT, "role") and len(table) and table[name].dtype.kind not in "if":
            raise InputError(f"{path} is damaged: its column {name} does not hold numbers")
    return table


def read_alpha(path: Path, users: Iterable[int]) -> pd.DataFrame:
    table, known = read_csv(path), {str(user) for user in users}
    numbers = all(kind.kind in "if" for kind in table.dtypes) and min(table.shape) > 0
    if not (numbers and table.columns[0] == "user" and table.columns.size > 1):
        raise InputError(f"{path} is damaged: it is no table of numbers by user")
    if not known >= {*map(str, table["user"]), *table.columns[1:]}:
        raise InputError(f"{path} has users that {USERS} lacks")
    return table.set_index("user")


def read_run(folder: Path) -> Run:
    if not (folder / MANIFEST).is_file():
        hint = f"; did you mean {folder / '*'}?" * any(folder.glob(f"*/{MANIFEST}"))
        raise InputError(f"{folder} is not a run folder: it has no {MANIFEST}{hint}")
    try:
        manifest = parse_manifest((folder / MANIFEST).read_bytes(), folder)
    except OSError as error:
        raise InputError(f"cannot read {folder / MANIFEST}: {error.strerror}") from None
    scores = ("test_bn", "ra", "sa", "val_ra", "val_sa", "macs", "paper_macs", "notes")
    results = _checked(read_csv(folder / RESULTS), folder / RESULTS, *scores)
    lacking = lacking_settings(results.columns)
    added = {name: float("nan") if value is None else value for name, value in lacking.items()}
    return Run(folder, manifest, results.assign(**added))


def load_results(folder: str | os.PathLike[str]) -> pd.DataFrame:
    with _opened(folder, RESULTS) as run:
        return run.results


def load_evaluations(folder: str | os.PathLike[str]) -> pd.DataFrame:
    with _opened(folder, RESULTS, EVALUATIONS) as run:
        return run.evaluations


@contextmanager
def _opened(folder: str | os.PathLike[str], *tables: str) -> Iterator[Run]:
    """Of a bucket, a copy of the `tables` alone."""
    try:
        if isinstance(store := open_store(os.fspath(folder), "the run"), Folder):
            yield read_run(expanded(folder))
            return
        if MANIFEST not in store.names():
            raise InputError(f"{store} is not a run folder: it has no {MANIFEST}")
        with tempfile.TemporaryDirectory() as copy:
            RunFiles(Path(copy), store, {}).download(MANIFEST, *tables)
            yield read_run(Path(copy))
    except (InputError, StorageError) as error:
        raise ValueError(str(error)) from None
