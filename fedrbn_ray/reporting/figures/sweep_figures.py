"""Figures of test scores against a swept setting, or against cost."""

from collections.abc import Iterator, Sequence
from itertools import product

from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, FixedLocator, FuncFormatter, LogLocator, NullLocator
from matplotlib.transforms import Bbox

from fedrbn_ray.reporting.configurations import Configuration, by_at_setting, finished
from fedrbn_ray.reporting.figures import charts
from fedrbn_ray.reporting.figures.charts import FACETS, SCORES, Chart, draw_spreads
from fedrbn_ray.reporting.labels import at_domains, at_place, at_share, at_text, variant_names
from fedrbn_ray.utils.grouping import grouped

_AXES = {"lambda": "λ", "temperature": "the temperature T", "at_ratio": "the AT share"}
_COST_PANELS = 9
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
    names = variant_names(configs, besides=[axis], told=FACETS)
    varying = (c for c in configs if c.settings[axis] is not None)
    if all(len(same) == 1 for same in grouped(varying, lambda c: (names[c], c.values(FACETS)))):
        return
    ticks = {x_of(config) for config in configs if config.settings[axis] is not None}
    caption = charts.seeds_text(configs)
    if any(config.settings[axis] is None for config in configs):
        caption += " A level line without markers is a method that does not read this setting."
    if axis == "at_ratio":
        caption += " The share is the real one, after rounding to whole users."
    for sheet in charts.sheets(study, configs, names):
        figure, rows = charts.panels(
            charts.scores(configs), _AXES[axis].removeprefix("the "), sheet
        )
        for series, axes in zip(sheet.values(), rows, strict=True):
            for (name, look, points), (column, panel) in product(series, axes.items()):
                style = {"color": look.colour, "label": name}
                if points[0].settings[axis] is not None:
                    points = sorted(points, key=x_of)
                    spreads = [config.spread(column) for config in points]
                    draw_spreads(panel, [*map(x_of, points)], spreads, marker=look.marker, **style)
                elif level := points[0].spread(column):
                    panel.axhline(level.mean, dashes=look.dashes, linewidth=1.2, **style)
                    if level.std:
                        band = level.mean - level.std, level.mean + level.std
                        panel.axhspan(*band, color=look.colour, alpha=0.12, linewidth=0)
        _ticks(figure.axes[0], ticks, log=axis == "temperature")
        charts.legend(figure)
        yield Chart(f"RA and SA against {_AXES[axis]}: {where}", caption, figure)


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
        for figure, page, drawn in charts.domain_sheets(
            study, configs, domains, charts.scores(configs)
        ):
            for (name, look, points), heights, axes in drawn:
                points = [config for config in points if at_domains(config)[0] in page]
                y = [heights[page.index(at_domains(config)[0])] for config in points]
                style = {"marker": look.marker, "color": look.colour, "label": name}
                for column, panel in axes.items():
                    spreads = [config.spread(column) for config in points]
                    draw_spreads(panel, y, spreads, in_rows=True, linestyle="none", **style)
            charts.legend(figure)
            who = f"{configs[0].at_users} of {configs[0].users} users AT"
            caption = "A row is the one domain that has AT users, and scores are over all domains."
            yield Chart(
                f"RA and SA by AT domain: {who}", f"{caption} {charts.seeds_text(configs)}", figure
            )


def cost_figures(study: Sequence[Configuration]) -> Iterator[Chart]:
    configs = finished(study)
    if len(configs) < 2:
        return
    settings = list(dict.fromkeys(map(at_text, configs)))
    fills = dict(zip(settings, _FILLS, strict=False)) if 1 < len(settings) <= len(_FILLS) else {}
    for sheet in charts.sheets(study, configs, variant_names(configs, told=FACETS), _COST_PANELS):
        figure, rows = charts.panels({"ra": SCORES["ra"]}, "MACs a round", sheet)
        for series, (panel,) in zip(sheet.values(), map(dict.values, rows), strict=True):
            for name, look, points in series:
                # Hollow where it may be, since methods often share their cost and their RA.
                style = {"marker": look.marker, "color": look.colour, "ls": "none", "ms": 6}
                panel.plot([], [], label=name, fillstyle="none", **style)
                for config in points:
                    if macs := config.spread("macs"):
                        style["fillstyle"] = fills.get(at_text(config), "none")
                        draw_spreads(panel, [macs.mean], [config.spread("ra")], **style)
        for setting, fill in fills.items():
            panel.plot([], [], "o", color="0.3", fillstyle=fill, label=setting)
        low, high = Bbox.union([each.dataLim for each in figure.axes]).intervalx
        panel.locator_params(axis="x", nbins=4 if charts.for_a_paper() or len(sheet) > 1 else 9)
        if high > 4 * low:
            panel.set_xscale("log")
            panel.xaxis.set_major_locator(LogLocator(subs=(1, 3) if high > 30 * low else (1, 2, 5)))
            panel.xaxis.set_minor_locator(NullLocator())
        panel.xaxis.set_major_formatter(EngFormatter())
        charts.legend(figure)
        who = f": {settings[0]}" if len(settings) == 1 else ""
        yield Chart(f"RA against MACs{who}", f"Training MACs. {charts.seeds_text(configs)}", figure)
