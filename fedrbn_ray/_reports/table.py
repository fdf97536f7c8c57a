"""The table of RA, SA and MACs, made from the run folder alone."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table

from fedrbn_ray._errors import InputError
from fedrbn_ray._records import FORMAT_VERSION, Trial
from fedrbn_ray._reports.run_folder import MANIFEST, RESULTS

_RELEASED = (
    "Threat model 'released' clips normalised images to [0, 1], which moves dark pixels by far "
    "more than epsilon. Use it only to compare with the paper's Digits numbers."
)


def make_console(**options: Any) -> Console:
    """Names from the user's data are text, never markup, and a path stays on one line."""
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True, **options)


def _print_table(console: Console, header: list[str], rows: list[list[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, name in enumerate(header):
        table.add_column(name, justify="right" if index else "left", no_wrap=True)
    for row in rows:
        table.add_row(*row)
    # At its natural width: fitted to a narrow terminal, it would lose digits.
    table.width = console.measure(table, options=console.options.update_width(10_000)).maximum
    console.print(table)


def _macs_text(macs: float) -> str:
    exponent = 12 if macs >= 1e12 else 9 if macs >= 1e9 else 6
    return f"{macs / 10**exponent:.2f}e{exponent}"


def _read(folder: Path) -> tuple[dict[str, Any], pd.DataFrame]:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if (found := manifest["format_version"]) > FORMAT_VERSION:
            raise InputError(f"{folder} has format {found}, which needs a newer fedrbn-ray")
        return manifest, pd.read_csv(folder / RESULTS, dtype=str, keep_default_na=False)
    except (OSError, ValueError, KeyError) as error:
        raise InputError(f"{folder} is not a readable run folder: {error}") from None


def print_results(console: Console, folder: Path) -> None:
    manifest, results = _read(folder)
    trials = manifest["trials"]
    if len(results):
        settings = [name for name in next(iter(trials.values()))["settings"] if name != "seed"]
        _print_scores(console, results, settings)
    for note, noted in results[results["notes"] != ""].groupby("notes", sort=False):
        console.print(f"Note on {', '.join(noted['trial'])}: {note}.")
    for name, trial in trials.items():
        if trial["status"] == "failed":
            console.print(f"Failed: {name}: {trial['cause']}")
    if unfinished := [name for name, trial in trials.items() if trial["status"] == "unfinished"]:
        console.print(f"Unfinished: {', '.join(unfinished)}")


def _print_scores(console: Console, results: pd.DataFrame, settings: list[str]) -> None:
    # Rows are averaged only if they differ in nothing but the seed.
    groups = [group for _, group in results.groupby(settings, sort=False)]
    values = {name: set(results[name]) - {""} for name in settings}
    shown = [n for n in settings if len(values[n]) > (0 if n in ("method", "lambda") else 1)]
    validation = [_validation(group) for group in groups]
    best = max((score for score in validation if score is not None), default=None)
    several_seeds = results["seed"].nunique() > 1

    rows = []
    for group, score in zip(groups, validation, strict=True):
        row = {name: group[name].iloc[0].removesuffix(".0") or "-" for name in shown}
        if several_seeds:
            row["seeds"] = str(len(group))
        row |= {"RA": _spread(group["ra"]), "SA": _spread(group["sa"])}
        if best is not None:
            mark = "*" if score == best and len(groups) > 1 else ""
            row["val"] = "-" if score is None else f"{mark}{score:.1f}"
        row["MACs"] = _macs_text(group["macs"].astype(float).mean())
        row["paper MACs"] = _macs_text(group["paper_macs"].astype(float).mean())
        rows.append(row)
    _print_table(console, list(rows[0]), [list(row.values()) for row in rows])

    console.print()
    spread = " (± is the standard deviation over seeds)" if several_seeds else ""
    console.print(f"RA, SA: test accuracy in percent, attacked and clean{spread}. MACs: per round.")
    if best is not None:
        chosen = "; * is the best row by it" if len(groups) > 1 else ""
        console.print(f"val: mean of validation RA and SA, which chose the tested round{chosen}.")
    if "released" in values["threat_model"]:
        console.print(_RELEASED)


def _validation(group: pd.DataFrame) -> float | None:
    scores = group[["val_ra", "val_sa"]].to_numpy()
    return None if (scores == "").any() else float(scores.astype(float).mean())


def _spread(column: "pd.Series[str]") -> str:
    scores = column.astype(float)
    return f"{scores.mean():.1f}" + (f" ± {scores.std():.1f}" if len(scores) > 1 else "")


def print_trials(console: Console, trials: Sequence[Trial]) -> None:
    """What a dry run would train."""
    header = ["trial", "users", "AT users", "rounds", "MACs a round"]
    rows = [
        [t.name, str(t.users), str(t.at_users), str(t.settings.rounds), _macs_text(t.macs)]
        for t in trials
    ]
    _print_table(console, header, rows)
    total = _macs_text(sum(trial.work for trial in trials))
    console.print(f"\nTraining takes at most {total} MACs in all. Evaluation comes on top.")
