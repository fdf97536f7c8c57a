"""A run as later commands find it, in a folder or a bucket. Imports no torch."""

from functools import cached_property
from pathlib import Path
from typing import Any

from fedrbn_ray._data.dataset import Dataset
from fedrbn_ray._data.loading import list_data, load_images
from fedrbn_ray._errors import InputError, StorageError, unknown
from fedrbn_ray._files import expanded
from fedrbn_ray._records import MANIFEST
from fedrbn_ray._reports.manifest import parse_manifest
from fedrbn_ray._reports.run_files import csv_rows
from fedrbn_ray._reports.run_folder import RESULTS, USERS
from fedrbn_ray._settings.layers import Layer, validate
from fedrbn_ray._settings.schema import BUILTIN, Settings
from fedrbn_ray._storage.store import open_store
from fedrbn_ray._text import listed


class StoredRun:
    def __init__(self, where: str) -> None:
        self.store = open_store(where, "the run")
        self.manifest = parse_manifest(self.read(MANIFEST), self.store)
        self.trials: dict[str, Any] = self.manifest["trials"]
        self.classes: list[str] = self.manifest["data"]["classes"]

    def read(self, name: str) -> bytes:
        try:
            content = self.store.read(name)
        except StorageError as error:
            raise InputError(str(error)) from None
        if content is None:
            kind = "a run folder" if name == MANIFEST else "whole"
            raise InputError(f"{self.store} is not {kind}: it has no {name.removeprefix('./')}")
        return content

    @cached_property
    def results(self) -> list[dict[str, str]]:
        return csv_rows(self.read(RESULTS))

    @cached_property
    def users(self) -> list[dict[str, str]]:
        return csv_rows(self.read(USERS))

    def settings(self, trial: str) -> Settings:
        return validate(
            Settings, [Layer(self.trials[trial]["settings"], f"{self.store}/{MANIFEST}")]
        )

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

    @property
    def directory(self) -> Path:
        """What the run's relative paths start from: where it was started, if that is here."""
        started = Path(self.manifest.get("directory", "."))
        return started if started.is_dir() else Path.cwd()

    def dataset(self, settings: Settings, moved_to: str | None) -> Dataset:
        data = moved_to or settings.data
        if not moved_to and data != BUILTIN:
            places = [folder / expanded(data) for folder in (self.directory, Path.cwd())]
            if not (found := [place for place in places if place.exists()]):
                raise InputError(f"the run's data, {data}, is gone; say where it is with --data")
            data = str(found[0])
        dataset = load_images(list_data(data), settings.image_size)
        if dataset.fingerprint() != self.manifest["data"]["fingerprint"]:
            raise InputError(
                f"{data} is not the data that the run had: its images, labels or domains differ"
            )
        return dataset
