"""Figures of what happens inside trials: over rounds, among users, and in propagation."""

import math
import textwrap
from collections.abc import Iterator, Sequence, Set
from itertools import product
from typing import Any

import matplotlib as mpl
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fedrbn_ray.reporting.configurations import (
    ASR,
    Configuration,
    by_at_setting,
    finished,
    varied,
)
from fedrbn_ray.reporting.figures import charts
from fedrbn_ray.reporting.figures.charts import FACETS, Chart, draw_spreads
from fedrbn_ray.reporting.labels import at_text, variant_name
from fedrbn_ray.utils.grouping import grouped

_CURVES = {
    "val_ra": "validation RA (%)",
    "val_sa": "validation SA (%)",
    "val_asr": "validation ASR (%)",
    "clean_loss": "clean training loss",
}
_MAPS_A_FIGURE, _HUGE_LOSS = 6, 50
_FEW_DOMAINS, _MOST_LABELS = 8, 45
# An AT marker is the larger, so that it shows around an equal ST one.
_ROLES = {"AT": ("full", 1.35), "ST": ("none", 0.9), "unseen": ("left", 1.1)}


def _one_for_each_trial(
    configs: Sequence[Configuration], differ: Set[str]
) -> dict[Configuration, str]:
    """Configurations that share their training, as test-time BNs do, are drawn as one."""
    shared = grouped(configs, lambda c: frozenset((o.run, o.trial) for o in c.by_seed.values()))
    names = {"lambda", *differ} - {"test_bn"}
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
        names = _one_for_each_trial(configs, {*varied(configs)} - FACETS)
        labels = _CURVES | {f"val_{n}": f"validation {n}" for c in configs for n in c.metrics}
        for sheet in charts.sheets(study, [*names], names):
            drawn = [each.configs[0] for series in sheet.values() for each in series]
            curves = {(c, column): _by_round(c, column) for c, column in product(drawn, labels)}
            shown = {n: labels[n] for n in labels if any(len(curves[c, n]) for c in drawn)}
            if not shown:
                continue
            figure, rows = charts.panels(shown, "round", sheet)
            for series, axes in zip(sheet.values(), rows, strict=True):
                for (name, look, (config, *_)), (column, panel) in product(series, axes.items()):
                    label = name + (" (unfinished)" if not config.finished else "")
                    _draw_curve(panel, curves[config, column], look, label)
            ticks = MaxNLocator(6, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1)
            figure.axes[0].xaxis.set_major_locator(ticks)
            charts.legend(figure)
            caption = "Means over users. Any band is the standard deviation over seeds."
            yield Chart(f"Learning curves: {at_text(configs[0])}", caption, figure)


def _draw_curve(panel: Axes, seeds: pd.DataFrame, look: charts.Look, label: str) -> None:
    mean, std = seeds.mean(axis=1), seeds.std(axis=1)
    marks = {"marker": look.marker, "markevery": max(1, len(seeds) // 6)}
    panel.plot(mean, color=look.colour, linewidth=1, label=label, **marks)
    if mean.max() > _HUGE_LOSS and "loss" in panel.get_ylabel():
        panel.set_yscale("log")
    if seeds.shape[1] > 1:
        band = mean - std, mean + std
        panel.fill_between(seeds.index, *band, color=look.colour, alpha=0.15, linewidth=0)


def domain_figures(study: Sequence[Configuration]) -> Iterator[Chart]:
    def of(role: str) -> dict[str, Any]:
        fill, size = _ROLES[role]
        face = {"markerfacecolor": "white"} if fill == "none" else {"fillstyle": fill}
        return {"linestyle": "none", "markersize": size * mpl.rcParams["lines.markersize"], **face}

    for configs in by_at_setting(finished(study)):
        roles = [r for r in _ROLES if r != "unseen" or any(c.unseen_users for c in configs)]
        labels = {name: text for name, text in charts.scores(configs).items() if name not in ASR}
        caption = "Test accuracy, as the mean over a domain's users of that kind. "
        for figure, page, drawn in charts.domain_sheets(study, configs, configs[0].domains, labels):
            seeds = set[int]()  # A domain's only AT user may be malicious under some.
            for (name, look, (config, *_)), y, axes in drawn:
                style = {"marker": look.marker, "color": look.colour, "zorder": 3}
                for role, (column, panel) in product(roles, axes.items()):
                    spreads = [config.role_spread(domain, role, column) for domain in page]
                    draw_spreads(panel, y, spreads, in_rows=True, **style, **of(role))
                    seeds |= {spread.seeds for spread in spreads if spread}
                axes["ra"].plot([], [], linestyle="none", label=name, **style)
            for role in roles:
                axes["ra"].plot([], [], marker="o", color="0.2", label=f"{role} users", **of(role))
            charts.legend(figure)
            title = f"AT users beside ST users: {at_text(configs[0])}"
            yield Chart(title, caption + charts.seeds_text(configs, seeds), figure)


def alpha_figures(study: Sequence[Configuration]) -> Iterator[Chart]:
    # Where the trial's temperature was ignored, α is uniform or trivial.
    mixing = [c for c in study if c.finished and pd.notna(c.finished[0].result["temperature"])]
    for configs in by_at_setting(c for c in mixing if c.finished[0].has_alpha):
        names = _one_for_each_trial(configs, {*varied(study)})
        many = len(configs[0].domains) > _FEW_DOMAINS
        tasks = grouped(names, lambda config: config.task)
        for page in (p for t in tasks for p in charts.in_parts(t, 1 if many else _MAPS_A_FIGURE)):
            figure = _heat_maps({config: names[config] for config in page}, many)
            caption = "Each row is an ST user, and adds up to 1 over the AT users who had trained."
            caption += " The tested round of the first seed."
            caption += " Red marks a malicious user." * any(c.malicious for c in configs)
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
        users = config.finished[0].users.set_index("user")
        domain_of, malicious = users["domain"], users["role"] == "malicious"
        x, y = (malicious[each.astype(int)].to_numpy().nonzero()[0] for each in alpha.axes[::-1])
        edges: list[Any] = [(k, -0.5) for k in x] + [(len(alpha.columns) - 0.5, k) for k in y]
        for xy in edges:
            panel.plot(*xy, "D", color="tab:red", clip_on=False, scalex=False, scaley=False)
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
