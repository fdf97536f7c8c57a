"""A run as later commands find it, finished or not, in a folder or a bucket."""

import io
import os
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from fedrbn_ray.config.layers import Layer, validate
from fedrbn_ray.config.schema import BUILTIN, Settings
from fedrbn_ray.datasets.dataset import Dataset
from fedrbn_ray.datasets.listing import Listing
from fedrbn_ray.datasets.loading import list_data, load_images
from fedrbn_ray.datasets.partition import load_partition
from fedrbn_ray.datasets.users import Rows, divide
from fedrbn_ray.runs.files import Row, csv_bytes, csv_rows, whole_lines
from fedrbn_ray.runs.layout import (
    ALPHA,
    EVALUATIONS,
    LATER_SCORES,
    MANIFEST,
    OUTCOMES,
    RESULTS,
    ROUNDS,
    USERS,
)
from fedrbn_ray.runs.manifest import parse_manifest
from fedrbn_ray.runs.migrations import for_every_point, with_later_settings
from fedrbn_ray.runs.outcomes import Outcomes, read_outcomes
from fedrbn_ray.runs.store import open_store
from fedrbn_ray.utils.errors import InputError, StorageError, unknown
from fedrbn_ray.utils.files import expanded
from fedrbn_ray.utils.grouping import grouped
from fedrbn_ray.utils.text import from_cell, listed

# A domain or a folder may be called `007` or `NA`.
_TEXT = ["trial", "test_bn", "at_domains", "data", "domain", "role", "notes", "test_samples"]
_TEXT += [
    "warnings",
    "worst_of",
    "code",
    "init_from",
    "partition",
    "attack_budgets",
    "lr_milestones",
    "unseen_domains",
    "source",
    "corruption",
]


class StoredRun:
    def __init__(self, where: str | os.PathLike[str]) -> None:
        self.store, self.folder = open_store(os.fspath(where), "the run"), expanded(where)
        self.name = Path(str(self.store)).resolve().name
        self.manifest = parse_manifest(self.read(MANIFEST), self.store)
        self.trials: dict[str, Any] = self.manifest["trials"]
        self.classes: list[str] = self.manifest["data"]["classes"]
        self._rows: dict[str, dict[str, list[Row]]] = {}

    def read(self, name: str) -> bytes:
        try:
            content = self.store.read(name)
        except StorageError as error:
            raise InputError(str(error)) from None
        if content is not None:
            return content
        if name != MANIFEST:
            raise InputError(f"{self.store} is not whole: it has no {os.path.normpath(name)}")
        hint = f"; did you mean {self.folder / '*'}?" if any(self.folder.glob(f"*/{name}")) else ""
        raise InputError(f"{self.store} is not a run folder: it has no {MANIFEST}{hint}")

    @cached_property
    def results(self) -> pd.DataFrame:
        needed = ("test_bn", "at_domains", "ra", "sa", "val_ra", "val_sa", "macs", "paper_macs")
        stored = self._table(RESULTS, content := self.read(RESULTS), "trial", *needed, "notes")
        rows = for_every_point(csv_rows(content + b"\n"), self.trials)
        columns = with_later_settings(dict(stored)) | dict.fromkeys(LATER_SCORES)
        return self._table(RESULTS, csv_bytes(columns, rows))

    @cached_property
    def rounds(self) -> pd.DataFrame:
        content = whole_lines(self.read(ROUNDS))
        return self._table(ROUNDS, content, "trial", "round", "clean_loss", "val_ra", "val_sa")

    @cached_property
    def users(self) -> pd.DataFrame:
        content = whole_lines(self.read(USERS))
        needed = ("trial", "test_bn", "user", "domain", "role", "ra", "sa")
        users = self._table(USERS, content, *needed)
        return users if "worst_ra" in users else users.assign(worst_ra=float("nan"))

    @cached_property
    def evaluations(self) -> pd.DataFrame:
        if EVALUATIONS not in self.store.names():
            return pd.DataFrame(columns=["trial"])
        needed = ("test_bn", "epsilon", "ra", "sa", "worst_ra", "worst_of", "warnings", "code")
        return self._table(EVALUATIONS, self.read(EVALUATIONS), "trial", *needed)

    def user_count(self, trial: str) -> int:
        """With the unseen ones."""
        return int(self.trials[trial]["users"] + self.trials[trial]["unseen_users"])

    def has_alpha(self, trial: str) -> bool:
        return ALPHA in self.store.names(self.trials[trial]["folder"])

    def alpha(self, trial: str) -> pd.DataFrame:
        name = f"{self.trials[trial]['folder']}/{ALPHA}"
        users = self.users["user"][self.users["trial"] == trial]
        table = self._table(name, self.read(name), "user").set_index("user")
        if table.empty or any(kind.kind not in "if" for kind in table.dtypes):
            raise InputError(f"{self.store}/{name} is damaged: it is no table of numbers by user")
        if not {*map(str, users)} >= {*map(str, table.index), *table.columns}:
            raise InputError(f"{self.store}/{name} has users that {USERS} lacks")
        return table

    def outcomes(self, trial: str, test_bn: str | None) -> Outcomes | None:
        """None for a trial that a release before 0.7 tested."""
        if OUTCOMES not in self.store.names(folder := self.trials[trial]["folder"]):
            return None
        rows = (row for row in self.rows(USERS, trial) if (row["test_bn"] or None) == test_bn)
        ra, name = [float(row["ra"]) for row in rows], f"{folder}/{OUTCOMES}".removeprefix("./")
        return read_outcomes(self.read(name), test_bn, ra, f"{self.store}/{name}")

    def _table(self, name: str, content: bytes, *needed: str) -> pd.DataFrame:
        path, file, types = f"{self.store}/{name}", io.BytesIO(content), dict.fromkeys(_TEXT, "str")
        try:
            table = pd.read_csv(file, dtype=types, keep_default_na=False, na_values=[""])
        except ValueError as error:
            raise InputError(f"{path} is damaged: {error}") from None
        for key in needed:
            if key not in table:
                raise InputError(f"{path} is damaged: it has no column {key}")
            if key not in _TEXT and len(table) and table[key].dtype.kind not in "if":
                raise InputError(f"{path} is damaged: its column {key} does not hold numbers")
        for label, column in table.select_dtypes(["object", "string"]).items():
            table[label] = column.map(from_cell, na_action="ignore").astype(column.dtype)
        return table

    def rows(self, name: str, trial: str) -> list[Row]:
        """One trial's, as text, so that no number changes."""
        if name not in self._rows:
            by_trial = grouped(csv_rows(self.read(name)), lambda row: row.get("trial"))
            self._rows[name] = {rows[0].get("trial", ""): rows for rows in by_trial}
        return self._rows[name].get(trial, [])

    def settings(self, trial: str) -> Settings:
        stored = Layer(self.trials[trial]["settings"], f"{self.store}/{MANIFEST}")
        return validate(Settings, [stored])

    def finished(self, named: str | None) -> list[str]:
        """The finished trials, or those that are named, with commas between."""
        done = [name for name, trial in self.trials.items() if trial["status"] == "finished"]
        names = list(dict.fromkeys(named.split(","))) if named else done
        for name in names:
            if name not in self.trials:
                advice = f"the run has {listed(list(self.trials))}"
                raise InputError(unknown("trial", name, self.trials, advice))
            if name not in done:
                raise InputError(f"the trial {name} has not finished, so it has no tested model")
        if not names:
            raise InputError(f"no trial of {self.store} has finished, so there is no tested model")
        return names

    def one_trial(self, named: str | None, user: int) -> str:
        trial, *others = self.finished(named)
        if others:
            raise InputError(
                f"name one trial with --trial, or trial= in Python: {listed([trial, *others])}"
            )
        if user not in range(users := self.user_count(trial)):
            raise InputError(f"--user is {user}, but the users are 0 to {users - 1}")
        return trial

    @property
    def directory(self) -> Path:
        """What the run's relative paths start from: where it was started, if that is here."""
        started = Path(self.manifest.get("directory", "."))
        return started if started.is_dir() else Path.cwd()

    def dataset(self, settings: Settings, moved_to: str | None) -> Dataset:
        return self._data(settings, moved_to)[1]

    def rows_of(
        self, trial: str, user: int, split: str, moved_to: str | None
    ) -> tuple[Dataset, Rows]:
        if split not in (splits := ("train", "val", "test")):
            raise InputError(unknown("split", split, splits))
        listing, dataset = self._data(settings := self.settings(trial), moved_to)
        partition = None
        if settings.partition != "none" and split != "test":
            partition = load_partition(str(self.directory / expanded(settings.partition)), listing)
            if partition.digest != self.trials[trial]["partition_digest"]:
                raise InputError(f"the partition {settings.partition} has changed since the run")
        seen, unseen = divide(dataset.domains, settings, dataset.labels, partition)
        return dataset, getattr([*seen, *unseen][user], split)

    def _data(self, settings: Settings, moved_to: str | None) -> tuple[Listing, Dataset]:
        data = moved_to or settings.data
        if not moved_to and data != BUILTIN:
            places = [folder / expanded(data) for folder in (self.directory, Path.cwd())]
            if not (found := [place for place in places if place.exists()]):
                raise InputError(f"the run's data, {data}, is gone; say where it is with --data")
            data = str(found[0])
        about = self.manifest["data"]
        listing = list_data(data, about.get("layout"), about["bit_depth"])
        dataset = load_images(listing, settings.image_size)
        dataset = dataset if about.get("keeps_repeats") else dataset.without_repeats()
        if dataset.fingerprint() != about["fingerprint"]:
            cause = "its images, labels or domains differ"
            raise InputError(f"{data} is not the data that the run had: {cause}")
        return listing, dataset
