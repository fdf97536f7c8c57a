"""The commands as functions, and the hooks of a method. See docs/extending.md.

A keyword is the flag of the same name. Bad settings or data raise ValueError, and a failed trial
raises RuntimeError once the others have finished.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Unpack

import pandas as pd

from fedrbn_ray import load_results
from fedrbn_ray._api import arguments, options, process
from fedrbn_ray._data.given import store_given
from fedrbn_ray._evaluation.stored_run import StoredRun
from fedrbn_ray._methods.base import Method, Step, UserInfo
from fedrbn_ray._methods.fedrbn import FedRBN
from fedrbn_ray._reports.reading import load_evaluations
from fedrbn_ray._settings.layers import ARGUMENTS
from fedrbn_ray._settings.reading import check_keys
from fedrbn_ray._settings.resolve import Request
from fedrbn_ray._settings.schema import Launch, Settings
from fedrbn_ray._settings.spaces import Space, load_space, parse_space

__all__ = [
    "FedRBN",
    "Method",
    "Run",
    "Step",
    "UserInfo",
    "evaluate",
    "export",
    "load_results",
    "sweep",
    "train",
]


@dataclass(frozen=True, eq=False)
class Run:
    """A finished run. It serves wherever its folder would."""

    folder: str
    results: pd.DataFrame = field(repr=False)

    def __fspath__(self) -> str:
        return self.folder


def train(
    data: options.Data | None = None,
    *,
    out: options.PathLike | None = None,
    resume: bool = False,
    **settings: Unpack[options.Options],
) -> Run:
    """Trains one federation. `data` is a folder, or has each domain's arrays or Dataset by name."""
    return _experiment(None, 1, data, out, resume, settings)


def sweep(
    space: options.PathLike | Mapping[str, Any],
    data: options.Data | None = None,
    *,
    seeds: int = 1,
    out: options.PathLike | None = None,
    resume: bool = False,
    **settings: Unpack[options.Options],
) -> Run:
    """Sweeps a built-in space, a space file, or a dict that holds what such a file would."""
    with arguments.as_value_error():
        if isinstance(space, Mapping):
            parsed = parse_space(arguments.plain(space), Path("space"))
        else:
            parsed = load_space(os.fspath(space))
    return _experiment(parsed, seeds, data, out, resume, settings)


def evaluate(
    run: options.PathLike,
    attack: str | Sequence[str] = "pgd",
    *,
    data: options.Data | None = None,
    **settings: Unpack[options.EvaluateOptions],
) -> pd.DataFrame:
    """Attacks a finished run again, and returns all of its evaluations.csv."""
    with arguments.as_value_error():
        given = arguments.with_callers_ray(arguments.plain({"attack": attack, **settings}))
        if data is not None:
            stored = StoredRun(os.fspath(run))
            given["data"] = _data(data, stored.settings(next(iter(stored.trials))))
    call = "fedrbn_ray.evaluate:_evaluate"
    process.call(call, os.fspath(run), given, ARGUMENTS, plugins=arguments.sent)
    return load_evaluations(run)


def export(
    run: options.PathLike,
    user: int,
    *,
    out: options.PathLike | None = None,
    **settings: Unpack[options.ExportOptions],
) -> Path:
    """Writes a user's model as an ordinary network, and returns the file."""
    with arguments.as_value_error():
        given = arguments.plain(settings)
    what = os.fspath(run), int(user), None if out is None else Path(out), given, ARGUMENTS
    return Path(process.call("fedrbn_ray.export:_export", *what, plugins=arguments.sent))


def _data(data: options.Data, settings: Settings) -> str:
    given = data if isinstance(data, str | os.PathLike) else store_given(data, settings.image_size)
    return os.fspath(given)


def _experiment(
    space: Space | None,
    seeds: int,
    data: options.Data | None,
    out: options.PathLike | None,
    resume: bool,
    settings: Mapping[str, Any],
) -> Run:
    with arguments.as_value_error():
        given = arguments.with_callers_ray(arguments.plain({"out": out, **settings}))
        check_keys(given, Settings.names() + Launch.names(), "in the call")
        request = Request(given, None, space, seeds, ARGUMENTS)
        if data is not None:
            given["data"] = _data(data, request.corners[0])
            request = Request(given, None, space, seeds, ARGUMENTS)
    call = "fedrbn_ray._cli.experiment:run_experiment"
    folder, finished = process.call(call, request, False, resume, plugins=arguments.sent)
    if not finished:
        trials = StoredRun(folder).trials
        causes = (f"{name}: {trial['cause']}" for name, trial in trials.items() if "cause" in trial)
        raise RuntimeError(f"not every trial of {folder} finished; {next(causes, 'see its log')}")
    return Run(folder, load_results(folder))
