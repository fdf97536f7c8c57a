"""What all figures share: their record, their look and their limits.

Each is drawn twice: as a wide PNG that carries its own caption, and as a PDF for a paper's column.
"""

import io
import math
import textwrap
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any, NamedTuple

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedrbn_ray.reporting.configurations import Configuration, Spread
from fedrbn_ray.reporting.figures.fonts import fonts_for
from fedrbn_ray.reporting.labels import caveats, study_text, variant_names
from fedrbn_ray.utils.text import printable

SCORES = {"ra": "RA (%)", "sa": "SA (%)"}
COLUMN, PAGE = 3.25, 6.75  # Inches, as in most papers of two columns.
_MOST_SERIES = 20
_MOST_FIGURES = 24
_MARKERS: list[Any] = [*"osD^vP<X>*pd", (4, 1, 0), (3, 1, 0), (6, 1, 0), (4, 1, 45), (3, 1, 180)]
_MARKERS += [(5, 0, 180), (5, 1, 180), "h"]
_DASH, _DOT, _LONG = (4, 1.5), (1, 1.5), (9, 2)
_DASHES = [_DASH, _DOT, _DASH + _DOT, _LONG, _DASH + 2 * _DOT, (1, 4), _LONG + _DOT, (4, 5)]
_DASHES += [2 * _DASH + _DOT, _LONG + 2 * _DOT, _LONG + _DASH, _DASH + 3 * _DOT, (1, 1.5, 1, 5)]
_DASHES += [2 * _DASH + 2 * _DOT, _LONG + 3 * _DOT, (9, 6), 2 * _LONG + _DOT, (4, 1.5, 4, 6)]
_DASHES += [_LONG + 2 * _DASH, (1, 1.5, 1, 1.5, 1, 5)]

_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # A domain may have a $ in its name.
    "font.size": 9,
    "figure.figsize": (10, 3.9),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.alpha": 0.3,
    "legend.frameon": False,
    "legend.handlelength": 3,
    "legend.columnspacing": 1,
    "lines.markersize": 5,
    "errorbar.capsize": 2,
    "figure.constrained_layout.use": True,
    "pdf.fonttype": 42,  # Publishers refuse Type 3 fonts.
}
_IN_A_COLUMN: dict[Any, Any] = {"font.size": 7, "figure.figsize": (COLUMN, 1.6)}
_IN_A_COLUMN |= {"lines.markersize": 4, "lines.linewidth": 1, "axes.titlesize": 7}


class Chart(NamedTuple):
    title: str
    caption: str
    figure: Figure


class Picture(NamedTuple):
    title: str
    caption: str
    files: dict[str, bytes]  # By suffix.
    wide: bool  # Its PDF takes both columns.
    notes: list[str]  # On its own study's threat model.


class Look(NamedTuple):
    """A series differs from the others in all three, so it can be told in grey too."""

    colour: Any
    marker: Any
    dashes: tuple[float, ...]


Painter = Callable[[Sequence[Configuration]], Iterator[Chart]]


@contextmanager
def styled(more: Mapping[Any, Any] = {}) -> Iterator[None]:
    with mpl.rc_context(_STYLE | dict(more)), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")  # fonts.py has a clearer.
        yield


def for_a_paper() -> bool:
    return bool(mpl.rcParams["figure.figsize"][0] == COLUMN)


def paint(painter: Painter, study: Sequence[Configuration]) -> list[Picture]:
    fonts, pictures = {"font.family": fonts_for(study).families}, list[Picture]()
    with styled(fonts | _IN_A_COLUMN):
        narrow = [chart.figure for chart in islice(painter(study), _MOST_FIGURES)]
        pdfs = [(_saved(figure, "pdf"), figure.get_figwidth() > COLUMN) for figure in narrow]
    with styled(fonts):
        charts = painter(study)
        for (pdf, wide), chart in zip(pdfs, charts, strict=False):
            more = len(pictures) + 1 == _MOST_FIGURES and next(charts, None)
            cut = " Further figures of this kind are left out." if more else ""
            texts = chart.title, study_text(study[0]), chart.caption + cut
            width = int(13.5 * chart.figure.get_figwidth())
            lines = [line for text in texts for line in textwrap.wrap(printable(text), width)]
            chart.figure.suptitle("\n".join(lines), x=0.01, ha="left", fontsize=9, linespacing=1.4)
            chart.figure.set_figheight(chart.figure.get_figheight() + 0.17 * (len(lines) - 2))
            files = {"png": _saved(chart.figure, "png"), "pdf": pdf}
            caption = f"On {texts[1]}. {texts[2]}"
            pictures.append(Picture(chart.title, caption, files, wide, caveats(study)))
    return pictures


def _saved(figure: Figure, suffix: str) -> bytes:
    figure.savefig(file := io.BytesIO(), format=suffix, dpi=130 if suffix == "png" else 300)
    return file.getvalue()


def scores(configs: Sequence[Configuration]) -> dict[str, str]:
    return SCORES | {name: name for config in configs for name in config.metrics}


def panels(labels: Mapping[str, str], x: str) -> tuple[Figure, dict[str, Axes]]:
    """Makes a panel for each label: side by side, or in a paper one above the other."""
    figure, stacked = Figure(), for_a_paper()
    shape = (len(labels), 1) if stacked else (1, len(labels))
    for place, label in enumerate(labels.values(), 1):
        figure.add_subplot(
            *shape, place, xlabel=x, ylabel=label, sharex=next(iter(figure.axes), None)
        )
    if stacked:
        figure.set_figheight(0.7 + 1.3 * len(labels) + 0.3 * (len(labels) == 1))
        for panel in figure.axes[:-1]:
            panel.set_xlabel("")
    return figure, dict(zip(labels, figure.axes, strict=True))


def legend(figure: Figure) -> None:
    """Puts the first panel's legend under all panels, and makes the figure taller for it."""
    # Matplotlib's own choice would drop a name that starts with an underscore.
    unnamed = "_child", "_nolegend_"
    handles = [
        line for line in figure.axes[0].lines if not str(line.get_label()).startswith(unnamed)
    ]
    labels = [str(line.get_label()) for line in handles]
    size = mpl.rcParams["font.size"]
    characters = int(112 * figure.get_figwidth() / size)
    labels = [textwrap.fill(printable(label), characters - 8) for label in labels]
    columns = max(1, min(len(labels), characters // (max(map(len, labels), default=0) + 7)))
    rows = math.ceil(len(labels) / columns) + sum(label.count("\n") for label in labels)
    figure.set_figheight(figure.get_figheight() + size / 45 * (rows - 1))
    figure.legend(handles, labels, loc="outside lower center", ncols=columns)


def domain_label(name: str, width: int = 16) -> str:
    """Shortens a name in its middle, since names that start alike differ at their end."""
    name = printable(name)
    short = name if len(name) <= 2 * width else f"{name[: width - 1]}…{name[-width:]}"
    return "\n".join(short[k : k + width] for k in range(0, len(short), width))


def domain_pages(domains: Sequence[str], series: int) -> list[Sequence[str]]:
    """Divides the domains into parts of about one size, each of which fits on a page."""
    pages = math.ceil(len(domains) / max(1, int(5.2 / _row_height(series))))
    size = math.ceil(len(domains) / pages)
    return [domains[start : start + size] for start in range(0, len(domains), size)]


def _row_height(series: int) -> float:
    return max(0.25, 0.06 + 0.075 * series)


def domain_panels(
    domains: Sequence[str], series: int, labels: Mapping[str, str]
) -> tuple[Figure, dict[str, Axes]]:
    """Makes panels side by side with a row for each domain, so that any name can be read."""
    figure = Figure()
    height = len(domains) * _row_height(series) * (1 if for_a_paper() else 1.3)
    figure.set_figheight(max(height, 1) + (0.7 if for_a_paper() else 1.3))
    for panel, label in zip(
        figure.subplots(1, len(labels), sharey=True), labels.values(), strict=True
    ):
        panel.set(xlabel=label, ylim=(len(domains) - 0.5, -0.5))
        panel.set_yticks(range(len(domains)), [domain_label(name) for name in domains])
        panel.set_yticks([place + 0.5 for place in range(len(domains) - 1)], minor=True)
        panel.tick_params(axis="y", which="both", length=0)
        panel.grid(False, axis="y")
        panel.grid(True, axis="y", which="minor", alpha=0.8)
    return figure, dict(zip(labels, figure.axes, strict=True))


def beside(place: int, series: int) -> float:
    """Returns where a series stands within a domain's row."""
    return 0.8 * ((place + 0.5) / series - 0.5)


def looks(study: Sequence[Configuration], series: Sequence[Sequence[Configuration]]) -> list[Look]:
    """A variant keeps its look from figure to figure, while there are enough looks."""
    names = variant_names(study)
    order = {name: place for place, name in enumerate(dict.fromkeys(names.values()))}
    places: Sequence[int] = [order[names[configs[0]]] for configs in series]
    if len(order) > _MOST_SERIES or len(set(places)) < len(places):
        places = range(len(series))
    return [*map(look, places)]


def look(place: int) -> Look:
    colour = mpl.colormaps["tab10" if place < 10 else "tab20b"](
        place if place < 10 else 2 * (place - 10)
    )
    return Look(colour, _MARKERS[place], _DASHES[place])


def legible(series: list[list[Configuration]]) -> tuple[list[list[Configuration]], str]:
    """Returns no more series than can be told apart, and a sentence if any were left out."""
    if len(series) <= _MOST_SERIES:
        return series, ""
    ranked = sorted(series, key=lambda configs: -max(config.validation or 0 for config in configs))
    cut = f" Only the {_MOST_SERIES} of {len(series)} with the best validation scores are drawn."
    return [each for each in series if each in ranked[:_MOST_SERIES]], cut


def draw_spreads(
    panel: Axes,
    places: Sequence[float],
    spreads: Sequence[Spread | None],
    in_rows: bool = False,
    **style: Any,
) -> None:
    means = [spread.mean if spread else math.nan for spread in spreads]
    stds = [spread.std or math.nan if spread else math.nan for spread in spreads]
    x, y = (means, places) if in_rows else (places, means)
    (line,) = panel.plot(x, y, **style)
    if any(spread and spread.std for spread in spreads):
        bars: dict[str, Any] = {"xerr": stds, "capsize": 0} if in_rows else {"yerr": stds}
        panel.errorbar(x, y, fmt="none", color=line.get_color(), elinewidth=0.8, **bars)


def seeds_text(configs: Sequence[Configuration]) -> str:
    counts = sorted({len(config.finished) for config in configs})
    if counts == [1]:
        return "One seed."
    span = f"{counts[0]} to {counts[-1]}" if len(counts) > 1 else counts[0]
    return f"Mean and standard deviation over {span} seeds."
