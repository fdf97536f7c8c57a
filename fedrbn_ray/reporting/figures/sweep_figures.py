"""Figures of test scores against a swept setting, or against cost."""

from collections.abc import Iterator, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, FixedLocator, FuncFormatter, LogLocator, NullLocator

from fedrbn_ray.reporting.configurations import Configuration, by_at_setting, finished
from fedrbn_ray.reporting.figures import charts
from fedrbn_ray.reporting.figures.charts import SCORES, Chart, draw_spreads
from fedrbn_ray.reporting.labels import at_domains, at_place, at_share, at_text, variant_names
from fedrbn_ray.utils.grouping import grouped

_AXES = {"lambda": "λ", "temperature": "the temperature T", "at_ratio": "the AT share"}
_FILLS = ("none", "full", "left", "right", "top", "bottom")


def propagation_figures(study: Sequence[Configuration], axis: str) -> Iterator[Chart]:
    """Plots scores against λ or the temperature, wherever there are both AT and ST users."""
    for configs in by_at_setting(finished(study)):
        if 0 < configs[0].at_users < configs[0].users:
            yield from _against(study, configs, axis, at_text(configs[0]))


def at_ratio_figures(study: Sequence[Configuration]) -> Iterator[Chart]:
    for configs in grouped(finished(study), lambda config: config.settings["at_domains"]):
        less = ", less those with a budget of 0" if any(c.demoting_budgets for c in configs) else ""
        yield from _against(study, configs, "at_ratio", f"AT users in {at_place(configs[0])}{less}")


def _against(
    study: Sequence[Configuration], configs: Sequence[Configuration], axis: str, where: str
) -> Iterator[Chart]:
    """Draws a curve for each variant that varies `axis`, and a level for any that ignores it."""
    x_of = at_share if axis == "at_ratio" else lambda config: config.settings[axis]
    names = variant_names(configs, besides=[axis])
    series = grouped(configs, names.get)
    curves = [s for s in series if s[0].settings[axis] is not None]
    if all(len(points) == 1 for points in curves):
        return
    series, cut = charts.legible(curves + [s for s in series if s[0].settings[axis] is None])
    figure, axes = charts.panels(charts.scores(configs), _AXES[axis].removeprefix("the "))
    for column, panel in axes.items():
        for points, look in zip(series, charts.looks(study, series), strict=True):
            style = {"color": look.colour, "label": names[points[0]]}
            if points in curves:
                points = sorted(points, key=x_of)
                spreads = [config.spread(column) for config in points]
                draw_spreads(panel, [*map(x_of, points)], spreads, marker=look.marker, **style)
            elif level := points[0].spread(column):
                panel.axhline(level.mean, dashes=look.dashes, linewidth=1.2, **style)
                if level.std:
                    band = level.mean - level.std, level.mean + level.std
                    panel.axhspan(*band, color=look.colour, alpha=0.12, linewidth=0)
        _ticks(panel, {x_of(config) for s in curves for config in s}, log=axis == "temperature")
    charts.legend(figure)
    caption = charts.seeds_text([config for s in series for config in s])
    if len(series) > len(curves):
        caption += " A level line without markers is a method that does not read this setting."
    if axis == "at_ratio":
        caption += " The share is the real one, after rounding to whole users."
    yield Chart(f"RA and SA against {_AXES[axis]}: {where}", caption + cut, figure)


def _ticks(panel: Axes, values: set[float], log: bool) -> None:
    if log:
        panel.set_xscale("log")
        panel.xaxis.set_minor_locator(NullLocator())
    if len(values) <= 8:
        panel.xaxis.set_major_locator(FixedLocator(sorted(values)))
    panel.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.3g}"))


def at_domain_figures(study: Sequence[Configuration]) -> Iterator[Chart]:
    single = [c for c in finished(study) if c.at_users and len(at_domains(c)) == 1]
    for configs in grouped(single, lambda config: (config.at_users, config.users)):
        domains = [domain for domain in configs[0].domains if [domain] in map(at_domains, configs)]
        if len(domains) < 2:
            continue
        names = variant_names(configs)
        series, cut = charts.legible(grouped(configs, names.get))
        for page in charts.domain_pages(domains, len(series)):
            figure, axes = charts.domain_panels(page, len(series), charts.scores(configs))
            for place, (colour, marker, _) in enumerate(charts.looks(study, series)):
                points = [config for config in series[place] if at_domains(config)[0] in page]
                y = [
                    page.index(at_domains(c)[0]) + charts.beside(place, len(series)) for c in points
                ]
                style = {"marker": marker, "color": colour, "label": names[series[place][0]]}
                for column, panel in axes.items():
                    spreads = [config.spread(column) for config in points]
                    draw_spreads(panel, y, spreads, in_rows=True, linestyle="none", **style)
            charts.legend(figure)
            who = f"{configs[0].at_users} of {configs[0].users} users AT"
            caption = "A row is the one domain that has AT users, and scores are over all users."
            caption += f" {charts.seeds_text(configs)}{cut}"
            yield Chart(f"RA and SA by AT domain: {who}", caption, figure)


def cost_figures(study: Sequence[Configuration]) -> Iterator[Chart]:
    configs = finished(study)
    if len(configs) < 2:
        return
    names = variant_names(configs)
    series, cut = charts.legible(grouped(configs, names.get))
    settings = list(dict.fromkeys(map(at_text, configs)))
    fills = dict(zip(settings, _FILLS, strict=False)) if 1 < len(settings) <= len(_FILLS) else {}
    figure, axes = charts.panels({"ra": SCORES["ra"]}, "MACs a round")
    panel = axes["ra"]
    for points, (colour, marker, _) in zip(series, charts.looks(study, series), strict=True):
        # Hollow where it may be, since methods often share their cost and their RA.
        style: dict[str, Any] = {
            "marker": marker,
            "color": colour,
            "linestyle": "none",
            "markersize": 6,
        }
        panel.plot([], [], label=names[points[0]], fillstyle="none", **style)
        for config in points:
            if macs := config.spread("macs"):
                fill = fills.get(at_text(config), "none")
                draw_spreads(panel, [macs.mean], [config.spread("ra")], fillstyle=fill, **style)
    for setting, fill in fills.items():
        panel.plot([], [], "o", color="0.3", fillstyle=fill, label=setting)
    low, high = panel.dataLim.intervalx
    panel.locator_params(axis="x", nbins=4 if charts.for_a_paper() else 9)
    if high > 4 * low:
        panel.set_xscale("log")
        panel.xaxis.set_major_locator(LogLocator(subs=(1, 3) if high > 30 * low else (1, 2, 5)))
        panel.xaxis.set_minor_locator(NullLocator())
    panel.xaxis.set_major_formatter(EngFormatter())
    charts.legend(figure)
    who = f": {settings[0]}" if len(settings) == 1 else ""
    caption = f"Training MACs. {charts.seeds_text(configs)}"
    yield Chart(f"RA against MACs{who}", caption + cut, figure)
