"""Figures of test scores against a swept setting, or against cost."""

from collections.abc import Callable, Iterator, Sequence

from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, FixedLocator, FuncFormatter, LogLocator, NullLocator

from fedrbn_ray._reports.cells import Cell, by_at_setting, grouped
from fedrbn_ray._reports.charts import (
    MARKERS,
    SCORES,
    Chart,
    colours,
    domain_ticks,
    draw_spreads,
    legend,
    legible,
    panels,
    seeds_text,
)
from fedrbn_ray._reports.labels import at_domains, at_place, at_share, at_text, variant_names


def _finished(study: Sequence[Cell]) -> list[Cell]:
    return [cell for cell in study if cell.finished]


def lambda_figures(study: Sequence[Cell]) -> Iterator[Chart]:
    for cells in by_at_setting(_finished(study)):
        if 0 < cells[0].at_users < cells[0].users:
            yield from _against(study, cells, "lambda", "λ", at_text(cells[0]))


def temperature_figures(study: Sequence[Cell]) -> Iterator[Chart]:
    for cells in by_at_setting(_finished(study)):
        if 0 < cells[0].at_users < cells[0].users:
            yield from _against(study, cells, "temperature", "the temperature T", at_text(cells[0]))


def at_ratio_figures(study: Sequence[Cell]) -> Iterator[Chart]:
    for cells in grouped(_finished(study), lambda cell: cell.settings["at_domains"]):
        where = f"AT users in {at_place(cells[0])}"
        yield from _against(study, cells, "at_ratio", "the AT share", where, at_share)


def _against(
    study: Sequence[Cell],
    cells: Sequence[Cell],
    axis: str,
    label: str,
    where: str,
    x: Callable[[Cell], float] | None = None,
) -> Iterator[Chart]:
    """A curve for each variant that varies `axis`, and a level for each that does not read it."""
    place_of = x or (lambda cell: cell.settings[axis])
    names = variant_names(cells, besides=[axis])
    series = grouped(cells, names.get)
    curves = [s for s in series if s[0].settings[axis] is not None]
    if all(len(points) == 1 for points in curves):
        return
    series, cut = legible(curves + [s for s in series if s[0].settings[axis] is None])
    colour = colours(study, series)
    figure, axes = panels(list(SCORES.values()), label.removeprefix("the "))
    for panel, column in zip(axes, SCORES, strict=True):
        for place, points in enumerate(series):
            style = {"color": colour[place], "label": names[points[0]]}
            if points in curves:
                points = sorted(points, key=place_of)
                spreads = [cell.spread(column) for cell in points]
                marker = MARKERS[place % len(MARKERS)]
                draw_spreads(panel, [*map(place_of, points)], spreads, marker=marker, **style)
            elif level := points[0].spread(column):
                panel.axhline(level.mean, linestyle="--", linewidth=1.2, **style)
                if level.std:
                    band = level.mean - level.std, level.mean + level.std
                    panel.axhspan(*band, color=colour[place], alpha=0.12, linewidth=0)
        _ticks(panel, {place_of(cell) for s in curves for cell in s}, log=axis == "temperature")
    legend(figure, axes[0])
    levels = " A dashed line is a method that does not read this setting." * (
        len(series) > len(curves)
    )
    rounded = " The share is the real one, after rounding to whole users." * (axis == "at_ratio")
    caption = seeds_text([cell for s in series for cell in s]) + levels + rounded + cut
    yield Chart(f"RA and SA against {label}: {where}", caption, figure)


def _ticks(panel: Axes, values: set[float], log: bool) -> None:
    if log:
        panel.set_xscale("log")
        panel.xaxis.set_minor_locator(NullLocator())
    if len(values) <= 8:
        panel.xaxis.set_major_locator(FixedLocator(sorted(values)))
    panel.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.3g}"))


def at_domain_figures(study: Sequence[Cell]) -> Iterator[Chart]:
    single = [cell for cell in _finished(study) if cell.at_users and len(at_domains(cell)) == 1]
    for cells in grouped(single, lambda cell: (cell.at_users, cell.users)):
        domains = [d for d in cells[0].domains if any(at_domains(cell) == [d] for cell in cells)]
        if len(domains) < 2:
            continue
        names = variant_names(cells)
        series, cut = legible(grouped(cells, names.get))
        colour = colours(study, series)
        figure, axes = panels(list(SCORES.values()), "the one domain that has AT users")
        for panel, column in zip(axes, SCORES, strict=True):
            for place, points in enumerate(series):
                aside = 0.7 * ((place + 0.5) / len(series) - 0.5)
                draw_spreads(
                    panel,
                    [domains.index(at_domains(cell)[0]) + aside for cell in points],
                    [cell.spread(column) for cell in points],
                    linestyle="none",
                    marker=MARKERS[place % len(MARKERS)],
                    color=colour[place],
                    label=names[points[0]],
                )
            domain_ticks(panel, domains)
        legend(figure, axes[0])
        who = f"{cells[0].at_users} of {cells[0].users} users AT"
        yield Chart(
            f"RA and SA by AT domain: {who}",
            f"Scores are over all users. {seeds_text(cells)}{cut}",
            figure,
        )


def cost_figures(study: Sequence[Cell]) -> Iterator[Chart]:
    cells = _finished(study)
    if len(cells) < 2:
        return
    names = variant_names(cells)
    series, cut = legible(grouped(cells, names.get))
    colour = colours(study, series)
    settings = list(dict.fromkeys(map(at_text, cells)))
    marked = 1 < len(settings) <= len(MARKERS)
    figure, (panel,) = panels([SCORES["ra"]], "MACs a round")
    for place, points in enumerate(series):
        panel.plot([], [], "o", color=colour[place], label=names[points[0]])
        for cell in points:
            if macs := cell.spread("macs"):
                marker = MARKERS[settings.index(at_text(cell))] if marked else "o"
                draw_spreads(
                    panel,
                    [macs.mean],
                    [cell.spread("ra")],
                    marker=marker,
                    color=colour[place],
                    # Hollow and ever larger, since methods often share their cost and their RA.
                    fillstyle="none",
                    markersize=4 + 8 * place / len(series),
                    markeredgewidth=1.5,
                )
    for marker, setting in zip(MARKERS, settings if marked else (), strict=False):
        panel.plot([], [], marker, color="0.3", fillstyle="none", label=setting)
    low, high = panel.dataLim.intervalx
    if high > 4 * low:
        panel.set_xscale("log")
        panel.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        panel.xaxis.set_minor_locator(NullLocator())
    panel.xaxis.set_major_formatter(EngFormatter())
    legend(figure, panel)
    who = f": {settings[0]}" if len(settings) == 1 else ""
    caption = f"Training MACs. Marker sizes only keep points apart. {seeds_text(cells)}{cut}"
    yield Chart(f"RA against MACs{who}", caption, figure)
