"""Figures of what happens inside trials: over rounds, among users, and in propagation."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import matplotlib as mpl
import pandas as pd
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fedrbn_ray.reporting.configurations import (
    Configuration,
    by_at_setting,
    finished,
    varied,
)
from fedrbn_ray.reporting.figures import charts
from fedrbn_ray.reporting.figures.charts import Chart, draw_spreads
from fedrbn_ray.reporting.labels import at_text, variant_name, variant_names
from fedrbn_ray.utils.grouping import grouped

_CURVES = {
    "val_ra": "validation RA (%)",
    "val_sa": "validation SA (%)",
    "clean_loss": "clean training loss",
}
_MAPS_A_FIGURE = 6
_FEW_DOMAINS, _MOST_LABELS = 8, 45
# An AT marker is the larger, so that it shows around an equal ST one.
_ROLES = {"AT": ("full", 1.35), "ST": ("none", 0.9), "unseen": ("left", 1.1)}


def _one_for_each_trial(configs: Sequence[Configuration]) -> dict[Configuration, str]:
    """Configurations that share their training, as test-time BNs do, are drawn as one."""
    shared = grouped(configs, lambda c: frozenset((o.run, o.trial) for o in c.by_seed.values()))
    names = {"lambda", *varied(configs)} - {"test_bn"}
    return {same[0]: variant_name(same[0], names - set(varied(same))) for same in shared}


def _by_round(config: Configuration, column: str) -> pd.DataFrame:
    """Returns a column for each seed, in the rounds that all have, so that the mean cannot jump."""
    rounds = [outcome.rounds for outcome in config.finished or config.by_seed.values()]
    started = {
        seed: r.set_index("round")[column]
        for seed, r in enumerate(rounds)
        if len(r) and column in r
    }
    return pd.DataFrame(started).dropna()


def learning_figures(study: Sequence[Configuration]) -> Iterator[Chart]:
    started = [c for c in study if any(len(outcome.rounds) for outcome in c.by_seed.values())]
    for configs in by_at_setting(started):
        names = _one_for_each_trial(configs)
        series, cut = charts.legible([[config] for config in names])
        looks = charts.looks(study, series)
        labels = _CURVES | {f"val_{n}": f"validation {n}" for c in configs for n in c.metrics}
        curves = {column: [_by_round(config, column) for (config,) in series] for column in labels}
        shown = {column: labels[column] for column in curves if any(map(len, curves[column]))}
        figure, axes = charts.panels(shown, "round")
        for column, panel in axes.items():
            for (config,), frame, look in zip(series, curves[column], looks, strict=True):
                mean, std = frame.mean(axis=1), frame.std(axis=1)
                label = names[config] + (" (unfinished)" if not config.finished else "")
                marks = {"marker": look.marker, "markevery": max(1, len(frame) // 6)}
                panel.plot(mean, color=look.colour, linewidth=1, label=label, **marks)
                if frame.shape[1] > 1:
                    band = mean - std, mean + std
                    panel.fill_between(
                        frame.index, *band, color=look.colour, alpha=0.15, linewidth=0
                    )
            ticks = MaxNLocator(6, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1)
            panel.xaxis.set_major_locator(ticks)
        charts.legend(figure)
        caption = "Means over users. Any band is the standard deviation over seeds."
        yield Chart(f"Learning curves: {at_text(configs[0])}", caption + cut, figure)


def domain_figures(study: Sequence[Configuration]) -> Iterator[Chart]:
    for configs in by_at_setting(finished(study)):
        names, domains = variant_names(configs), configs[0].domains
        series, cut = charts.legible([[config] for config in configs])
        looks = dict(
            zip((config for (config,) in series), charts.looks(study, series), strict=True)
        )
        for page in charts.domain_pages(domains, len(series)):
            caption = "Test accuracy, as the mean over a domain's users of that kind. "
            caption += charts.seeds_text(configs) + cut
            figure = _by_domain(page, looks, names)
            yield Chart(f"AT users beside ST users: {at_text(configs[0])}", caption, figure)


def _by_domain(
    domains: Sequence[str], looks: dict[Configuration, charts.Look], names: dict[Configuration, str]
) -> Figure:
    figure, axes = charts.domain_panels(domains, len(looks), charts.scores([*looks]))
    roles = [role for role in _ROLES if role != "unseen" or any(c.unseen_users for c in looks)]

    def of(role: str) -> dict[str, Any]:
        fill, size = _ROLES[role]
        face = {"markerfacecolor": "white"} if fill == "none" else {"fillstyle": fill}
        return {"linestyle": "none", "markersize": size * mpl.rcParams["lines.markersize"], **face}

    for place, (config, look) in enumerate(looks.items()):
        y = [row + charts.beside(place, len(looks)) for row in range(len(domains))]
        style = {"marker": look.marker, "color": look.colour, "zorder": 3}
        for role, (column, panel) in product(roles, axes.items()):
            spreads = [config.role_spread(domain, role, column) for domain in domains]
            draw_spreads(panel, y, spreads, in_rows=True, **style, **of(role))
        axes["ra"].plot([], [], linestyle="none", label=names[config], **style)
    for role in roles:
        axes["ra"].plot([], [], marker="o", color="0.2", label=f"{role} users", **of(role))
    charts.legend(figure)
    return figure


def alpha_figures(study: Sequence[Configuration]) -> Iterator[Chart]:
    # Where the trial's temperature was ignored, α is uniform or trivial.
    mixing = [c for c in study if c.finished and pd.notna(c.finished[0].result["temperature"])]
    for configs in by_at_setting(c for c in mixing if c.finished[0].has_alpha):
        names = list(_one_for_each_trial(configs).items())
        many = len(configs[0].domains) > _FEW_DOMAINS
        for start in range(0, len(names), maps := 1 if many else _MAPS_A_FIGURE):
            figure = _heat_maps(dict(names[start : start + maps]), many)
            caption = "Each row is an ST user, and adds up to 1 over the AT users who had trained."
            caption += " The tested round of the first seed."
            yield Chart(f"Similarity weights α: {at_text(configs[0])}", caption, figure)


def _heat_maps(names: dict[Configuration, str], many_domains: bool) -> Figure:
    columns = min(3, len(names))
    rows = math.ceil(len(names) / columns)
    size: tuple[float, float] = 10 if columns > 1 else 7, 1.5 + 2.7 * rows
    if many_domains:
        size = (charts.PAGE, 6.5) if charts.for_a_paper() else (10, 9.5)
    elif charts.for_a_paper():
        size = charts.PAGE if columns > 1 else charts.COLUMN, 0.3 + 2.1 * rows
    figure = Figure(figsize=size)
    alphas = [config.finished[0].run.alpha(config.finished[0].trial) for config in names]
    most = max(alpha.to_numpy().max() for alpha in alphas)
    shades: dict[str, Any] = {"cmap": "Blues", "vmin": 0, "vmax": most}
    for place, (config, alpha) in enumerate(zip(names, alphas, strict=True)):
        title = textwrap.fill(names[config], 70 if many_domains else 28)
        panel = figure.add_subplot(rows, columns, place + 1, title=title)
        image = panel.imshow(alpha, aspect="auto", interpolation="nearest", **shades)
        panel.set(xlabel="AT users", ylabel="" if place % columns else "ST users")
        domain_of = config.finished[0].users.set_index("user")["domain"]
        at_domains = [domain_of[int(user)] for user in alpha.columns]
        slanted = {} if many_domains else {"ha": "right", "rotation_mode": "anchor"}
        _bands(panel.xaxis, at_domains, rotation=90 if many_domains else 30, **slanted)
        _bands(panel.yaxis, [domain_of[user] for user in alpha.index])
        panel.grid(False)
        panel.grid(True, which="minor", color="0.4")
        panel.spines[:].set_visible(True)
        panel.tick_params(which="both", length=0, labelleft=place % columns == 0)
    figure.colorbar(image, ax=figure.axes, label="α", shrink=0.8)
    return figure


def _bands(axis: Axis, domains: list[str], **text: Any) -> None:
    """Puts a label in the middle of each domain's users, and a line between domains."""
    bands = grouped(range(len(domains)), domains.__getitem__)
    named = bands[:: math.ceil(len(bands) / _MOST_LABELS)]
    labels = [charts.domain_label(domains[band[0]], 10).replace("\n", "") for band in named]
    axis.set_ticks([(band[0] + band[-1]) / 2 for band in named], labels, **text)
    axis.set_ticks([band[0] - 0.5 for band in bands[1:]], minor=True)
