"""The facts that a run holds: its manifest, and each trial's result, rounds and attacks."""

import json
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from typing import Any, TypeVar

from fedrbn_ray.config.layers import Layer, validate
from fedrbn_ray.config.schema import Settings
from fedrbn_ray.runs.files import Row, whole_lines
from fedrbn_ray.runs.layout import ATTACKS, MANIFEST, OUTCOMES, RESULT, ROUND_LOG, trial_file
from fedrbn_ray.runs.manifest import parse_manifest
from fedrbn_ray.runs.migrations import converted_files, identity
from fedrbn_ray.runs.outcomes import Outcomes, read_outcomes
from fedrbn_ray.runs.result import Result, file_digest
from fedrbn_ray.runs.store import Folder, Store
from fedrbn_ray.utils.errors import InputError, StorageError

T = TypeVar("T")


class RunFolder:
    """Reads none of the tables at the root, and writes nothing.

    `manifest["trials"]` is what the last command asked for, and `trials` is what the run has: a
    trial's result stands until a new one replaces it. With `repair`, a damaged one counts as none.
    """

    def __init__(self, store: Store, repair: bool = False) -> None:
        self.store, self._repair = store, repair
        self._converted: dict[str, bytes] = {}
        if (content := self.find(MANIFEST)) is None:
            inside = isinstance(store, Folder) and any(store.path.glob(f"*/{MANIFEST}"))
            hint = f"; did you mean {store}/*?" if inside else ""
            raise InputError(f"{store} is not a run folder: it has no {MANIFEST}{hint}")
        self.manifest = parse_manifest(content, store)
        self._converted = converted_files(store, self.manifest, repair)
        self.tested = {name: found for name, found in self._of_all(self._result).items() if found}
        self.trials: dict[str, Any] = dict(self.manifest["trials"])
        for name, entry in self.trials.items():
            if name in self.tested:
                self.trials[name] = self.tested[name].described(entry)
            elif entry["status"] == "finished":
                self.trials[name] = entry | {"status": "unfinished"}

    def find(self, name: str) -> bytes | None:
        try:
            return self._converted[name] if name in self._converted else self.store.read(name)
        except StorageError as error:
            raise InputError(str(error)) from None

    def path(self, trial: str, name: str) -> str:
        """Returns where a trial's file lies within the run."""
        return trial_file(self.manifest["trials"][trial], name)

    def read(self, trial: str, name: str) -> bytes:
        """Returns a file of a finished trial, and checks that it is the one its result names."""
        if (content := self.find(path := self.path(trial, name))) is None:
            raise InputError(f"{self.store} is not whole: it has no {path}; --resume restores it")
        if (digest := self.tested[trial].files.get(name)) and file_digest(content) != digest:
            raise self.damaged(path)
        return content

    def damaged(self, path: str) -> InputError:
        return InputError(f"{self.store}/{path} is damaged; delete it, and --resume restores it")

    def settings(self, trial: str) -> Settings:
        stored = Layer(self.trials[trial]["settings"], f"{self.store}/{MANIFEST}")
        return validate(Settings, [stored])

    def outcomes(self, trial: str, test_bn: str | None) -> Outcomes | None:
        """Returns None if the trial has no such file, or no result with this BN."""
        result, content = self.tested.get(trial), self.find(path := self.path(trial, OUTCOMES))
        if not (result and result.of_bn(test_bn)) or content is None:
            return None
        ra = [row["ra"] for row in result.users if row["test_bn"] == test_bn]
        if not (outcomes := read_outcomes(content, test_bn, ra)):
            raise self.damaged(path)
        return outcomes

    @cached_property
    def round_rows(self) -> dict[str, list[Row]]:
        return self._of_all(self._rounds)

    def attack_files(self, trial: str) -> Iterator[str]:
        """Yields the paths of all attacks in the trial's folder, whichever weights they met."""
        folder = self.path(trial, ATTACKS)
        paths = (f"{folder}/{name}" for name in self.store.names(folder))
        for path in dict.fromkeys([*paths, *self._converted]):
            if path.startswith(f"{folder}/") and path.endswith(".json"):
                yield path

    def _of_all(self, read: Callable[[str], T]) -> dict[str, T]:
        with ThreadPoolExecutor(16) as pool:  # A bucket takes its time over each request.
            trials = self.manifest["trials"]
            return dict(zip(trials, pool.map(read, trials), strict=True))

    def _result(self, trial: str) -> Result | None:
        if not (content := self.find(path := self.path(trial, RESULT))):
            return None
        with suppress(ValueError, KeyError, TypeError):
            result = Result(**json.loads(content))
            entry, data = self.manifest["trials"][trial], self.manifest["data"]["fingerprint"]
            if (identity(result.settings), result.fingerprint) != (
                identity(entry["settings"]),
                data,
            ):
                folder = f"{self.store}/{entry['folder']}"
                raise InputError(
                    f"{folder} holds another run's trial; put this run's back, or delete its files"
                )
            if result.is_whole(trial, entry):
                return result
        if self._repair:
            return None
        raise self.damaged(path)

    def _rounds(self, trial: str) -> list[Row]:
        lines = whole_lines(self.find(path := self.path(trial, ROUND_LOG)) or b"").splitlines()
        with suppress(ValueError, KeyError, TypeError):
            rows = [json.loads(line) for line in lines]
            if all(row["trial"] == trial and isinstance(row["round"], int) for row in rows):
                return rows
        raise InputError(f"{self.store}/{path} is damaged; delete it, or its damaged lines")
