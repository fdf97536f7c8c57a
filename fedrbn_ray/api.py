"""The commands as functions, and the hooks of a method. See docs/python.md.

A keyword is the flag of the same name. Bad settings or data raise ValueError, and a failed trial
raises RuntimeError once the others have finished.
"""

import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
from torch import Tensor, nn

from fedrbn_ray import load_results
from fedrbn_ray.config.evaluation import Choice
from fedrbn_ray.config.files import check_keys
from fedrbn_ray.config.launch import Launch
from fedrbn_ray.config.layers import ARGUMENTS, Layer, validate
from fedrbn_ray.config.request import Request
from fedrbn_ray.config.schema import Settings
from fedrbn_ray.config.spaces import Space, load_space, parse_space
from fedrbn_ray.datasets.layouts.given import store_given
from fedrbn_ray.datasets.partition import store_partition
from fedrbn_ray.evaluation.export import export_user, user_module
from fedrbn_ray.experiments.arguments import plain, within_callers_task
from fedrbn_ray.experiments.run import run_experiment
from fedrbn_ray.federated.batches import as_tensors
from fedrbn_ray.federated.reports import RoundReport
from fedrbn_ray.methods.base import Method
from fedrbn_ray.methods.baselines import FATBN, MART, TRADES, FATAvg, FATAvgDBN, FATProx
from fedrbn_ray.methods.calfat import CalFAT
from fedrbn_ray.methods.cheap import FATBNFGSM, FATBNNFGSM, FATBNFree
from fedrbn_ray.methods.fatbn_carry import CalFATCarry, FATBNCarry, FATBNCarryView
from fedrbn_ray.methods.fedrbn import FedRBN
from fedrbn_ray.methods.fedrbn_own import FedRBNOwn
from fedrbn_ray.methods.fedrob import FedRob
from fedrbn_ray.methods.sfat import SFAT
from fedrbn_ray.methods.views import ServerRound, Step, Updates, UserInfo, UserRound
from fedrbn_ray.poisoning.base import Coalition, Poisoning
from fedrbn_ray.runs.reader import StoredRun
from fedrbn_ray.runs.records import Observer, Trial
from fedrbn_ray.runs.store import Folder
from fedrbn_ray.utils import plugins
from fedrbn_ray.utils.errors import as_builtin_errors
from fedrbn_ray.utils.files import expanded
from fedrbn_ray.utils.process_state import as_in_a_new_process

__all__ = ["Run", "evaluate", "export", "load_results", "load_run", "sweep", "train"]
__all__ += ["FedRBN", "Method", "ServerRound", "Step", "Updates", "UserInfo", "UserRound"]
__all__ += ["FATBN", "FATBNFGSM", "FATAvg", "FATAvgDBN", "FATBNCarry", "FATBNCarryView", "FATProx"]
__all__ += ["MART", "SFAT", "TRADES", "CalFAT", "Coalition", "FedRBNOwn", "FedRob", "Poisoning"]
__all__ += ["FATBNNFGSM", "CalFATCarry", "FATBNFree"]

_Path = str | os.PathLike[str]
_Data = _Path | Mapping[str, Any]
_Attack = str | Callable[..., Tensor]
_OnRound = Callable[[dict[str, Any]], object]
_one_call_at_a_time = threading.RLock()  # Generators and Ray belong to the whole process.


@dataclass(frozen=True, eq=False)
class Run:
    """A run's tables and models. It can be passed wherever the path of its folder would do."""

    folder: str
    """The run's absolute path, or its URI."""
    results: pd.DataFrame = field(repr=False)
    """`results.csv`: a row for each finished trial and test-time BN."""

    def __fspath__(self) -> str:
        return self.folder

    @cached_property
    def rounds(self) -> pd.DataFrame:
        """`rounds.csv`: a row for each trial and round."""
        with as_builtin_errors():
            return StoredRun(self).rounds

    @cached_property
    def users(self) -> pd.DataFrame:
        """`users.csv`: a row for each finished trial, test-time BN and user."""
        with as_builtin_errors():
            return StoredRun(self).users

    @property
    def evaluations(self) -> pd.DataFrame:
        """`evaluations.csv` as it is now, since `evaluate` adds to it."""
        with as_builtin_errors():
            return StoredRun(self).evaluations

    def model(self, user: int, **choice: Any) -> nn.Module:
        """Returns the user's tested model, in evaluation mode, from images in [0, 1] to logits.

        The keywords `trial`, `test_bn` and `model` are the flags of `fedrbn export`. A sweep needs
        `trial`.
        """
        with _call():
            return user_module(StoredRun(self), int(user), _choice(choice))

    def data(
        self, user: int, split: str = "test", *, trial: str | None = None, data: _Path | None = None
    ) -> tuple[Tensor, Tensor]:
        """Returns the user's images in [0, 1] and their labels, for `"train"`, `"val"` or `"test"`.

        A sweep needs `trial`. `data` says where the run's data is, if it has moved.
        """
        with _call():
            run = StoredRun(self)
            moved_to = None if data is None else os.fspath(data)
            return as_tensors(*run.rows_of(run.one_trial(trial, user), int(user), split, moved_to))


def load_run(path: _Path) -> Run:
    """Opens the run in a folder or at an `s3://` URI, whether it has finished or not."""
    with as_builtin_errors():
        run = StoredRun(path)
        return Run(
            str(run.store) if isinstance(run.store, Folder) else os.fspath(path), run.results
        )


def train(
    data: _Data | None = None,
    *,
    out: _Path | None = None,
    resume: bool = False,
    on_round: _OnRound | None = None,
    **settings: Any,
) -> Run:
    """Trains one federation, as `fedrbn train` does.

    `data` is a folder, or a dict with each domain's arrays or Dataset by name. `on_round` is called
    after every round with a dict of its `trial`, `round` and numbers, as `rounds.csv` has them.
    """
    with _call():
        return _experiment(None, 1, data, {"out": out, **settings}, resume, on_round)


def sweep(
    space: _Path | Mapping[str, Any],
    data: _Data | None = None,
    *,
    seeds: int = 1,
    out: _Path | None = None,
    resume: bool = False,
    on_round: _OnRound | None = None,
    **settings: Any,
) -> Run:
    """Runs a sweep, as `fedrbn tune` does.

    `space` is the name of a built-in space, a space file, or a dict that holds what such a file
    would. The other arguments are those of `train`.
    """
    with _call():
        if isinstance(space, Mapping):
            parsed = parse_space(plain(space), Path("space"))
        else:
            parsed = load_space(os.fspath(space))
        return _experiment(parsed, seeds, data, {"out": out, **settings}, resume, on_round)


def evaluate(
    run: _Path,
    attack: _Attack | Sequence[_Attack] = "pgd",
    *,
    data: _Data | None = None,
    **settings: Any,
) -> pd.DataFrame:
    """Attacks a finished run again, and returns all of its `evaluations.csv`.

    The keywords are the flags of `fedrbn evaluate`.
    """
    from fedrbn_ray.experiments.evaluate import run_evaluation  # Matplotlib is slow to load.

    with _call():
        given = within_callers_task(plain({"attack": attack, **settings}))
        if data is not None and not isinstance(data, str | os.PathLike):
            stored = StoredRun(run)
            size = stored.settings(next(iter(stored.trials))).image_size
            data = store_given(data, size, stored.manifest["data"]["bit_depth"])
        given |= {} if data is None else {"data": os.fspath(data)}
        run_evaluation(os.fspath(run), given, ARGUMENTS)
        return StoredRun(run).evaluations


def export(run: _Path, user: int, *, out: _Path | None = None, **settings: Any) -> Path:
    """Writes a user's model as an ordinary network, and returns the file's path.

    The keywords are the flags of `fedrbn export`.
    """
    with _call():
        file = None if out is None else expanded(out).absolute()
        return export_user(StoredRun(run), int(user), _choice(settings), file).absolute()


@contextmanager
def _call() -> Iterator[None]:
    with _one_call_at_a_time, as_builtin_errors(), plugins.files_read_anew(), as_in_a_new_process():
        yield


def _choice(given: Mapping[str, Any]) -> Choice:
    return validate(Choice, [Layer(plain(given), ARGUMENTS)])


@dataclass
class _Rounds(Observer):
    call: _OnRound

    def on_round(self, trial: Trial, report: RoundReport) -> None:
        self.call({"trial": trial.name, "round": report.round} | report.metrics())


def _experiment(
    space: Space | None,
    seeds: int,
    data: _Data | None,
    settings: Mapping[str, Any],
    resume: bool,
    on_round: _OnRound | None,
) -> Run:
    if not isinstance(partition := settings.get("partition", ""), str | os.PathLike):
        settings = {**settings, "partition": store_partition(partition, data)}
    given = within_callers_task(plain(settings))
    same_code = bool(given.pop("same_code", False))
    check_keys(given, Settings.names() + Launch.names(), "in the call")
    if isinstance(data, str | os.PathLike):
        given["data"], data = os.fspath(data), None
    elif data is not None:
        given["data"] = "given"  # Until it is stored.
    request = Request(given, None, space, seeds, ARGUMENTS)
    observers = [_Rounds(on_round)] if on_round else []
    out, finished, error = run_experiment(request, False, resume, observers, data, same_code)
    if finished:
        return load_run(out)
    failed = (item for item in StoredRun(out).manifest["trials"].items() if "cause" in item[1])
    name, trial = next(failed, ("a trial", {"cause": "see its log"}))
    failure = RuntimeError(f"not every trial of {out} finished; {name}: {trial['cause']}")
    if trial.get("traceback") and not error:
        failure.add_note(trial["traceback"])
    # With the error's own traceback, a post-mortem debugger opens at the user's line.
    raise failure.with_traceback(error.__traceback__ if error else None) from error
