"""All tables and figures of some runs: as files in `report/`, and as one `report.html`."""

import base64
import hashlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

import jinja2

from fedrbn_ray.config.wording import value_text
from fedrbn_ray.reporting.configurations import varied
from fedrbn_ray.reporting.explorer import explorer_data
from fedrbn_ray.reporting.figures import sweep_figures, trial_figures
from fedrbn_ray.reporting.figures.charts import Painter, Picture, paint
from fedrbn_ray.reporting.figures.fonts import font_warnings
from fedrbn_ray.reporting.labels import study_text
from fedrbn_ray.reporting.protocol import setup_text
from fedrbn_ray.reporting.results import Options, Results, gather
from fedrbn_ray.reporting.tables.kinds import TABLES, WRITERS, table_text
from fedrbn_ray.reporting.tables.latex import beyond_pdflatex, escape, figure_float
from fedrbn_ray.reporting.tables.table import Table, escape_markdown
from fedrbn_ray.runs.layout import REPORT, REPORT_FILES, REPORT_OPTIONS
from fedrbn_ray.runs.store import Bucket, Folder, Store
from fedrbn_ray.utils.errors import InputError
from fedrbn_ray.utils.files import write_output
from fedrbn_ray.utils.text import decoded, listed

FIGURES: dict[str, tuple[str, Painter]] = {
    "lambda": ("λ", partial(sweep_figures.propagation_figures, axis="lambda")),
    "at_ratio": ("AT share", sweep_figures.at_ratio_figures),
    "temperature": ("Temperature", partial(sweep_figures.propagation_figures, axis="temperature")),
    "at_domain": ("AT domain", sweep_figures.at_domain_figures),
    "cost": ("Cost", sweep_figures.cost_figures),
    "learning": ("Learning curves", trial_figures.learning_figures),
    "domains": ("AT and ST users", trial_figures.domain_figures),
    "alpha": ("Similarity weights", trial_figures.alpha_figures),
}
_KINDS, _SUFFIXES = [*TABLES, *FIGURES, "setup", "figures"], [*WRITERS, "png", "pdf"]


def pictures_of(results: Results, kind: str) -> list[Picture]:
    return [picture for study in results.studies for picture in paint(FIGURES[kind][1], study)]


def _stem(kind: str, place: int) -> str:
    return f"{kind}-{place + 1}" if place else kind


def picture_files(kind: str, pictures: Sequence[Picture]) -> dict[str, bytes]:
    return {
        f"{_stem(kind, place)}.{suffix}": content
        for place, picture in enumerate(pictures)
        for suffix, content in picture.files.items()
    }


def write_report(results: Results) -> list[str]:
    """Writes into the first run's folder. Returns warnings on names that a file cannot show."""
    tables = {kind: make(results) for kind, make in TABLES.items()}
    pictures = {kind: pictures_of(results, kind) for kind in FIGURES}
    texts = {
        f"{_stem(kind, place)}.{suffix}": table_text(
            results, replace(table, stem=_stem(kind, place)), suffix
        )
        for kind in tables
        for place, table in enumerate(tables[kind])
        for suffix in WRITERS
    }
    finished = ([config for config in each if config.finished] for each in results.settings)
    if setups := [setup_text(configs) for configs in finished if configs]:
        for suffix, escaped in {"md": escape_markdown, "tex": escape}.items():
            texts[f"setup.{suffix}"] = "\n\n".join(map(escaped, setups)) + "\n"
    if floats := [*_floats(pictures)]:
        texts["figures.tex"] = "\n".join([r"% Needs \usepackage{graphicx}", *floats])
    files = {name: decoded(text).encode() for name, text in texts.items()}
    for kind in pictures:
        files |= picture_files(kind, pictures[kind])
    store = results.runs[0].store
    beside = [_place(run.store, store) for run in results.runs[1:]]
    _keep_options(store, beside, results.options)
    replace_files(store, _KINDS, _SUFFIXES, files)
    warnings = font_warnings(results.configs)
    _write(store, REPORT, decoded(_html(results, tables, pictures, setups, warnings)).encode())
    if beyond := [n for n, text in texts.items() if n.endswith(".tex") and beyond_pdflatex(text)]:
        advice = "compile with XeLaTeX or LuaLaTeX, and a font that has their script"
        warnings.append(f"pdfLaTeX cannot set some names in {listed(beyond, 3)}; {advice}")
    return warnings


def remove_report(store: Store) -> None:
    """Leaves the user's own files, and the options with which to make the report again."""
    if REPORT_FILES in store.names() and store.read(REPORT_OPTIONS) is None:
        _keep_options(store, [], Options())
    store.delete(REPORT)
    replace_files(store, _KINDS, _SUFFIXES, {})


def gather_as_before(out: str, store: Store) -> Results:
    """Returns the results of the folders and the flags that the run's last report had."""
    try:
        stored = json.loads(store.read(REPORT_OPTIONS) or '{"beside": []}')
        root = store.path.resolve() if isinstance(store, Folder) else Path()
        beside = [each if "://" in each else str(root / each) for each in stored.pop("beside")]
        options = Options(**stored)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"{store}/{REPORT_OPTIONS} is damaged") from None
    return gather([out, *beside], *options)


def _keep_options(store: Store, beside: list[str], options: Options) -> None:
    stored = {"beside": beside, **options._asdict()}
    _write(store, REPORT_OPTIONS, json.dumps(stored, indent=2).encode())


def _place(other: Store, first: Store) -> str:
    """Returns a relative path where there is one, so that the folders can move together."""
    if isinstance(other, Folder) and isinstance(first, Folder):
        return os.path.relpath(other.path.resolve(), first.path.resolve())
    return other.uri if isinstance(other, Bucket) else str(other)


def _floats(pictures: dict[str, list[Picture]]) -> Iterator[str]:
    for kind, each in pictures.items():
        for place, picture in enumerate(each):
            caption = [f"{picture.title}.", picture.caption, *picture.notes]
            yield figure_float(_stem(kind, place), " ".join(caption), picture.wide)


def replace_files(
    store: Store, kinds: Sequence[str], suffixes: Sequence[str], files: dict[str, bytes]
) -> None:
    """A figure left by an earlier report, of other folders, would pass for one of this."""
    for name, content in files.items():
        _write(store, f"{REPORT_FILES}/{name}", content)
    ours = re.compile(rf"({'|'.join(kinds)})(-\d+)?\.({'|'.join(suffixes)})")
    for name in store.names(REPORT_FILES):
        if ours.fullmatch(name) and name not in files:
            store.delete(f"{REPORT_FILES}/{name}")


def _write(store: Store, name: str, content: bytes) -> None:
    if isinstance(store, Folder):
        write_output(store.path / name, content)
    else:
        store.write(name, content)


def _html(
    results: Results,
    tables: dict[str, list[Table]],
    pictures: dict[str, list[Picture]],
    setups: list[str],
    warnings: list[str],
) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    runs = [
        {"name": r.name, "finished": r.results["trial"].nunique(), **r.manifest}
        for r in results.runs
    ]
    script = Path(__file__).with_name("explorer.js").read_text(encoding="utf-8")
    return environment.get_template("report.html.jinja").render(
        runs=runs,
        studies=study_text(*results.configs),
        remarks=[*results.remarks, *(f"Warning: {warning}." for warning in warnings)],
        setups=setups,
        trials=explorer_data(results),
        script=script,
        script_digest=hashlib.sha256(script.encode()).digest(),
        tables=tables,
        figures=[(kind, FIGURES[kind][0], each) for kind, each in pictures.items() if each],
        common=_common_settings(results),
        version=version("fedrbn-ray"),
    )


def _common_settings(results: Results) -> dict[str, str]:
    differ = varied(results.configs)
    settings = (item for config in results.configs for item in config.settings.items())
    common = {name: value for name, value in settings if value is not None and name not in differ}
    return {name: value_text(name, value) for name, value in common.items()}
