"""What all figures share: their record, their look and their limits."""

import io
import textwrap
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from math import nan
from typing import Any, NamedTuple

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedrbn_ray.reporting.labels import study_text, variant_names
from fedrbn_ray.reporting.results import Configuration, Spread

SCORES = {"ra": "RA (%)", "sa": "SA (%)"}
MARKERS = "osD^vP<X>*"
_MOST_SERIES = 20
_MOST_FIGURES = 24

_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # A domain may have a $ in its name.
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.alpha": 0.3,
    "legend.frameon": False,
    "lines.markersize": 5,
    "errorbar.capsize": 2,
    "figure.constrained_layout.use": True,
    "pdf.fonttype": 42,  # Publishers refuse Type 3 fonts.
}


class Chart(NamedTuple):
    title: str
    caption: str
    figure: Figure


class Picture(NamedTuple):
    title: str
    caption: str
    files: dict[str, bytes]  # By suffix.


Painter = Callable[[Sequence[Configuration]], Iterator[Chart]]


@contextmanager
def styled() -> Iterator[None]:
    with mpl.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        yield


@styled()
def paint(painter: Painter, study: Sequence[Configuration]) -> list[Picture]:
    pictures, charts = [], painter(study)
    for place, chart in enumerate(islice(charts, _MOST_FIGURES), 1):
        more = place == _MOST_FIGURES and next(charts, None)
        caption = chart.caption + (" Further figures of this kind are left out." if more else "")
        # A figure travels without the report, so it carries its own setting and caption.
        texts = (chart.title, study_text(study[0]), caption)
        lines = [line for text in texts for line in textwrap.wrap(text, 135)]
        chart.figure.suptitle("\n".join(lines), x=0.01, ha="left", fontsize=9, linespacing=1.4)
        chart.figure.set_figheight(chart.figure.get_figheight() + 0.17 * (len(lines) - 2))
        files = {}
        for suffix in ("png", "pdf"):
            chart.figure.savefig(file := io.BytesIO(), format=suffix, dpi=130)
            files[suffix] = file.getvalue()
            chart.figure.set_layout_engine("none")  # Laying it out takes half of the time.
        pictures.append(Picture(chart.title, caption, files))
    return pictures


def panels(labels: Mapping[str, str], x: str) -> tuple[Figure, dict[str, Axes]]:
    """Side by side, one for each column that `labels` names."""
    figure = Figure(figsize=(10, 3.9))
    for place, label in enumerate(labels.values(), 1):
        figure.add_subplot(1, len(labels), place, xlabel=x, ylabel=label)
    return figure, dict(zip(labels, figure.axes, strict=True))


def legend(figure: Figure) -> None:
    """The first panel's, under all panels, in rows that are added to the figure's height."""
    handles, labels = figure.axes[0].get_legend_handles_labels()
    columns = max(1, min(len(labels), 125 // (max(map(len, labels), default=0) + 8)))
    figure.set_figheight(figure.get_figheight() + 0.2 * (len(labels) / columns - 1))
    figure.legend(handles, labels, loc="outside lower center", ncols=columns)


def domain_ticks(panel: Axes, domains: Sequence[str]) -> None:
    panel.set_xticks(range(len(domains)), domains, rotation=20, ha="right", rotation_mode="anchor")
    panel.set_xticks([place + 0.5 for place in range(len(domains) - 1)], minor=True)
    panel.set_xlim(-0.5, len(domains) - 0.5)
    panel.grid(False, axis="x")
    panel.grid(True, axis="x", which="minor")


def colours(study: Sequence[Configuration], series: Sequence[Sequence[Configuration]]) -> list[Any]:
    """A variant keeps its colour from figure to figure, while there are enough colours."""
    names = variant_names(study)
    order = {name: place for place, name in enumerate(dict.fromkeys(names.values()))}
    places: Sequence[int] = [order[names[configs[0]]] for configs in series]
    if len(order) > _MOST_SERIES:
        places = range(len(series))
    return [mpl.colormaps["tab20"](2 * (place % 10) + place // 10) for place in places]


def legible(series: list[list[Configuration]]) -> tuple[list[list[Configuration]], str]:
    """No more series than colours can tell apart, and the sentence that owns up to it."""
    if len(series) <= _MOST_SERIES:
        return series, ""
    ranked = sorted(series, key=lambda configs: -max(config.validation or 0 for config in configs))
    cut = f" Only the {_MOST_SERIES} of {len(series)} with the best validation scores are drawn."
    return ranked[:_MOST_SERIES], cut


def draw_spreads(
    panel: Axes, x: Sequence[float], spreads: Sequence[Spread | None], **style: Any
) -> None:
    means = [spread.mean if spread else nan for spread in spreads]
    stds = [spread.std or nan if spread else nan for spread in spreads]
    (line,) = panel.plot(x, means, **style)
    if any(spread and spread.std for spread in spreads):
        panel.errorbar(x, means, stds, fmt="none", color=line.get_color(), elinewidth=0.8)


def seeds_text(configs: Sequence[Configuration]) -> str:
    counts = sorted({len(config.finished) for config in configs})
    if counts == [1]:
        return "One seed."
    span = f"{counts[0]} to {counts[-1]}" if len(counts) > 1 else counts[0]
    return f"Mean and standard deviation over {span} seeds."
