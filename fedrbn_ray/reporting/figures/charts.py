"""What all figures share: their record, their look and their limits.

Each is drawn twice: as a wide PNG that carries its own caption, and as a PDF for a paper's column.
"""

import io
import math
import textwrap
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice, pairwise, product
from typing import Any, NamedTuple, TypeVar

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedrbn_ray.config.relations import TASK
from fedrbn_ray.reporting.configurations import AT_SETTING, Configuration, Spread, asr_of, varied
from fedrbn_ray.reporting.figures.fonts import fonts_for
from fedrbn_ray.reporting.labels import caveats, setting_texts, study_text, variant_names
from fedrbn_ray.reporting.protocol import threat_text
from fedrbn_ray.utils.grouping import grouped
from fedrbn_ray.utils.text import printable

SCORES = {"ra": "RA (%)", "sa": "SA (%)"}
COLUMN, PAGE = 3.25, 6.75  # Inches, as in most papers of two columns.
# What panels differ in. Each figure has its own way with who is AT.
FACETS = TASK - {*AT_SETTING, "seed"}
_MOST_SERIES, _MOST_TASKS = 20, 3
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
    "axes.titlesize": 9,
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


class Series(NamedTuple):
    name: str
    look: Look
    configs: list[Configuration]


_Item = TypeVar("_Item")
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
            texts = chart.title, study_text(study[0]), threat_text(study) + chart.caption + cut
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
    asr = {name: f"{text} (%)" for name, text in asr_of(configs).items()}
    return SCORES | asr | {name: name for config in configs for name in config.metrics}


def sheets(
    study: Sequence[Configuration],
    configs: Sequence[Configuration],
    names: Mapping[Configuration, str],
    most: int = _MOST_TASKS,
) -> Iterator[dict[str, list[Series]]]:
    """Yields each figure's series, by the title of their panels. A panel holds one task, and
    whatever does not fit goes on to another figure."""
    differ = {*varied(configs)} & FACETS
    known = [*dict.fromkeys(variant_names(study, told=FACETS).values())]
    for part in in_parts([*dict.fromkeys(names[config] for config in configs)], _MOST_SERIES):
        # A variant keeps its look from figure to figure, while there are enough looks.
        order = known if len(known) <= _MOST_SERIES and {*part} <= {*known} else part
        tasks = grouped((c for c in configs if names[c] in part), lambda c: c.values(differ))
        for page in in_parts(tasks, most):
            yield {
                " ".join(setting_texts(task[0], differ)): [
                    Series(names[same[0]], look(order.index(names[same[0]])), same)
                    for same in grouped(task, names.get)
                ]
                for task in page
            }


def in_parts(items: Sequence[_Item], most: int) -> list[Sequence[_Item]]:
    """Divides the items into as few parts as may be, of about one size."""
    parts = math.ceil(len(items) / max(1, most))
    starts = [math.ceil(k * len(items) / max(1, parts)) for k in range(parts + 1)]
    return [items[start:end] for start, end in pairwise(starts)]


def panels(
    labels: Mapping[str, str], x: str, titles: Collection[str] = ("",)
) -> tuple[Figure, list[dict[str, Axes]]]:
    """Makes a row of panels for each title, with one for each label. A lone label's panels stand
    side by side instead, and in a paper a lone title's stand one above the other."""
    figure, paper, count = Figure(), for_a_paper(), len(titles) * len(labels)
    columns = len(labels) if len(labels) > 1 else min(len(titles), 3)
    columns = 1 if paper and len(titles) == 1 else columns
    rows = math.ceil(count / columns)
    for place, (title, label) in enumerate(product(titles, labels.values())):
        above = figure.axes[place % len(labels)] if place >= len(labels) else None
        panel = figure.add_subplot(
            *(rows, columns, place + 1),
            sharex=next(iter(figure.axes), None),
            sharey=above if "%" in label else None,  # One task's loss may dwarf another's.
        )
        panel.set(xlabel=x if place + columns >= count else "", ylabel=label)
        panel.set_title("" if place % len(labels) else _title(title, len(labels)), loc="left")
    if paper:
        height = 0.7 + 1.3 * rows + 0.3 * (count == 1)
        figure.set_size_inches(PAGE if columns > 1 else COLUMN, height)
    elif rows > 1:
        figure.set_figheight(1 + 2.3 * rows)
    axes = iter(figure.axes)
    return figure, [{name: next(axes) for name in labels} for _ in titles]


def _title(text: str, across: int) -> str:
    return textwrap.fill(printable(text), 30 if across == 1 else 45)


def legend(figure: Figure) -> None:
    """Puts one legend under all panels, which makes the figure taller, and hides empty panels."""
    for panel in figure.axes:  # Such as that of ASR, in a task without a backdoor.
        if not any(np.isfinite(line.get_ydata()).any() for line in panel.lines):
            panel.set_axis_off()
    # Matplotlib's own choice would drop a name that starts with an underscore.
    unnamed = "_child", "_nolegend_"
    lines = {str(line.get_label()): line for panel in figure.axes for line in panel.lines}
    labels = [label for label in lines if not label.startswith(unnamed)]
    handles = [lines[label] for label in labels]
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


def domain_sheets(
    study: Sequence[Configuration],
    configs: Sequence[Configuration],
    domains: Sequence[str],
    labels: Mapping[str, str],
) -> Iterator[tuple[Figure, Sequence[str], list[tuple[Series, list[float], dict[str, Axes]]]]]:
    """Yields figures with a row for each domain, so that any name can be read. With each come its
    domains, and every series with its heights in their rows and its panels."""
    names = variant_names(configs, told=FACETS)
    row = max(0.25, 0.06 + 0.075 * min(_MOST_SERIES, len({*names.values()})))  # Inches.
    for page in in_parts(domains, int(5.2 / row)):
        height = max(len(page) * row * (1 if for_a_paper() else 1.3), 1)
        for sheet in sheets(study, configs, names, int(5.2 / (len(page) * row + 0.5))):
            figure, drawn = Figure(), []
            figure.set_figheight(len(sheet) * (height + 0.4) + (0.3 if for_a_paper() else 0.9))
            if for_a_paper() and any(sheet):  # Its legend and its caption are long.
                figure.set_figwidth(PAGE)
            grid = figure.subplots(
                len(sheet), len(labels), sharex="col", sharey=True, squeeze=False
            )
            for (title, series), axes in zip(sheet.items(), grid, strict=True):
                axes[0].set_title(_title(title, len(labels)), loc="left")
                for k, each in enumerate(series):
                    y = [n + 0.8 * ((k + 0.5) / len(series) - 0.5) for n in range(len(page))]
                    drawn.append((each, y, dict(zip(labels, axes, strict=True))))
            for panel, label in zip(grid[-1], labels.values(), strict=True):
                panel.set(xlabel=label, ylim=(len(page) - 0.5, -0.5))
                panel.set_yticks(range(len(page)), [domain_label(name) for name in page])
                panel.set_yticks([place + 0.5 for place in range(len(page) - 1)], minor=True)
            for panel in figure.axes:
                panel.tick_params(which="both", left=False, labelbottom=True)
                panel.grid(False, axis="y")
                panel.grid(True, axis="y", which="minor", alpha=0.8)
            yield figure, page, drawn


def look(place: int) -> Look:
    colour = mpl.colormaps["tab10" if place < 10 else "tab20b"](
        place if place < 10 else 2 * (place - 10)
    )
    return Look(colour, _MARKERS[place], _DASHES[place])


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


def seeds_text(configs: Sequence[Configuration], others: Collection[int] = ()) -> str:
    """`others` are the seeds of points that may have fewer than their configuration."""
    counts = sorted({len(config.finished) for config in configs}.union(others))
    if counts == [1]:
        return "One seed."
    span = f"{counts[0]} to {counts[-1]}" if len(counts) > 1 else counts[0]
    return f"Mean and standard deviation over {span} seeds."
