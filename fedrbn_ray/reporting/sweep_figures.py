"""Figures of test scores against a swept setting, or against cost."""

from collections.abc import Callable, Iterator, Sequence

from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, FixedLocator, FuncFormatter, LogLocator, NullLocator

from fedrbn_ray.reporting.charts import (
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
from fedrbn_ray.reporting.labels import at_domains, at_place, at_share, at_text, variant_names
from fedrbn_ray.reporting.results import Configuration, by_at_setting
from fedrbn_ray.utils.grouping import grouped


def _finished(study: Sequence[Configuration]) -> list[Configuration]:
    return [config for config in study if config.finished]


def lambda_figures(study: Sequence[Configuration]) -> Iterator[Chart]:
    for configs in by_at_setting(_finished(study)):
        if 0 < configs[0].at_users < configs[0].users:
            yield from _against(study, configs, "lambda", "λ", at_text(configs[0]))


def temperature_figures(study: Sequence[Configuration]) -> Iterator[Chart]:
    for configs in by_at_setting(_finished(study)):
        if 0 < configs[0].at_users < configs[0].users:
            yield from _against(
                study, configs, "temperature", "the temperature T", at_text(configs[0])
            )


def at_ratio_figures(study: Sequence[Configuration]) -> Iterator[Chart]:
    for configs in grouped(_finished(study), lambda config: config.settings["at_domains"]):
        where = f"AT users in {at_place(configs[0])}"
        yield from _against(study, configs, "at_ratio", "the AT share", where, at_share)


def _against(
    study: Sequence[Configuration],
    configs: Sequence[Configuration],
    axis: str,
    label: str,
    where: str,
    x: Callable[[Configuration], float] | None = None,
) -> Iterator[Chart]:
    """A curve for each variant that varies `axis`, and a level for each that does not read it."""
    place_of = x or (lambda config: config.settings[axis])
    names = variant_names(configs, besides=[axis])
    series = grouped(configs, names.get)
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
                spreads = [config.spread(column) for config in points]
                marker = MARKERS[place % len(MARKERS)]
                draw_spreads(panel, [*map(place_of, points)], spreads, marker=marker, **style)
            elif level := points[0].spread(column):
                panel.axhline(level.mean, linestyle="--", linewidth=1.2, **style)
                if level.std:
                    band = level.mean - level.std, level.mean + level.std
                    panel.axhspan(*band, color=colour[place], alpha=0.12, linewidth=0)
        _ticks(panel, {place_of(config) for s in curves for config in s}, log=axis == "temperature")
    legend(figure, axes[0])
    levels = (
        " A dashed line is a method that does not read this setting."
        if len(series) > len(curves)
        else ""
    )
    rounded = (
        " The share is the real one, after rounding to whole users." if axis == "at_ratio" else ""
    )
    caption = seeds_text([config for s in series for config in s]) + levels + rounded + cut
    yield Chart(f"RA and SA against {label}: {where}", caption, figure)


def _ticks(panel: Axes, values: set[float], log: bool) -> None:
    if log:
        panel.set_xscale("log")
        panel.xaxis.set_minor_locator(NullLocator())
    if len(values) <= 8:
        panel.xaxis.set_major_locator(FixedLocator(sorted(values)))
    panel.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.3g}"))


def at_domain_figures(study: Sequence[Configuration]) -> Iterator[Chart]:
    single = [
        config for config in _finished(study) if config.at_users and len(at_domains(config)) == 1
    ]
    for configs in grouped(single, lambda config: (config.at_users, config.users)):
        domains = [
            d for d in configs[0].domains if any(at_domains(config) == [d] for config in configs)
        ]
        if len(domains) < 2:
            continue
        names = variant_names(configs)
        series, cut = legible(grouped(configs, names.get))
        colour = colours(study, series)
        figure, axes = panels(list(SCORES.values()), "the one domain that has AT users")
        for panel, column in zip(axes, SCORES, strict=True):
            for place, points in enumerate(series):
                aside = 0.7 * ((place + 0.5) / len(series) - 0.5)
                draw_spreads(
                    panel,
                    [domains.index(at_domains(config)[0]) + aside for config in points],
                    [config.spread(column) for config in points],
                    linestyle="none",
                    marker=MARKERS[place % len(MARKERS)],
                    color=colour[place],
                    label=names[points[0]],
                )
            domain_ticks(panel, domains)
        legend(figure, axes[0])
        who = f"{configs[0].at_users} of {configs[0].users} users AT"
        yield Chart(
            f"RA and SA by AT domain: {who}",
            f"Scores are over all users. {seeds_text(configs)}{cut}",
            figure,
        )


def cost_figures(study: Sequence[Configuration]) -> Iterator[Chart]:
    configs = _finished(study)
    if len(configs) < 2:
        return
    names = variant_names(configs)
    series, cut = legible(grouped(configs, names.get))
    colour = colours(study, series)
    settings = list(dict.fromkeys(map(at_text, configs)))
    marked = 1 < len(settings) <= len(MARKERS)
    figure, (panel,) = panels([SCORES["ra"]], "MACs a round")
    for place, points in enumerate(series):
        panel.plot([], [], "o", color=colour[place], label=names[points[0]])
        for config in points:
            if macs := config.spread("macs"):
                marker = MARKERS[settings.index(at_text(config))] if marked else "o"
                draw_spreads(
                    panel,
                    [macs.mean],
                    [config.spread("ra")],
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
    caption = f"Training MACs. Marker sizes only keep points apart. {seeds_text(configs)}{cut}"
    yield Chart(f"RA against MACs{who}", caption, figure)
