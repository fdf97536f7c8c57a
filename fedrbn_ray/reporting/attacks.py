"""What `evaluate` shows: its table, and RA against ε from its checks."""

import io
import math
from collections.abc import Sequence

from rich.console import Console

from fedrbn_ray.config.evaluation import HUGE_EPSILON
from fedrbn_ray.config.wording import value_text
from fedrbn_ray.reporting.corruptions import named_rows
from fedrbn_ray.reporting.figures.charts import SCORES, legend, look, panels, styled
from fedrbn_ray.reporting.labels import model_text
from fedrbn_ray.reporting.tables.table import Table, print_table
from fedrbn_ray.runs.files import Row
from fedrbn_ray.utils.text import printable

_MOST_CURVES = 20


def print_attacks(console: Console, rows: Sequence[Row], checks: Sequence[Row]) -> None:
    scores = {"ra": "RA", "sa": "SA", "worst_ra": "worst RA"}
    if any(row["unseen_ra"] is not None for row in rows):
        scores |= {"unseen_ra": "unseen RA", "unseen_sa": "unseen SA"}
    body = [
        [_label(row), text, f"{row['images']:,}", *(_percent(row[name]) for name in scores)]
        for text, row in named_rows(rows)
    ]
    notes = [
        "Worst RA: accuracy under the strongest attack on each image, among the attacks within ε "
        "that ran on all images."
    ]
    header = ["trial", "attack", "images", *scores.values()]
    print_table(console, Table("Test accuracy in percent", header, body, notes=notes, labels=2))

    if curves := _curves(checks):
        radii = sorted({radius for curve in curves.values() for radius in curve})
        body = [
            [name, *(f"{curve[r]:.1f}" if r in curve else "-" for r in radii)]
            for name, curve in curves.items()
        ]
        header = ["any" if r == HUGE_EPSILON else value_text("epsilon", r) for r in radii]
        console.print()
        print_table(console, Table("RA against ε, under L∞ PGD-20", ["trial", *header], body))
    warnings = (f"{row['trial']}: {w}" for row in rows for w in row["warnings"].split("; ") if w)
    for warning in dict.fromkeys(warnings):
        console.print(printable(f"Warning: {warning}"))


@styled()
def epsilon_figure(checks: Sequence[Row]) -> bytes | None:
    if not (curves := _curves(checks)):
        return None
    figure, (axes,) = panels({"ra": SCORES["ra"]}, "ε, in grey levels (1/255)")
    for place, (name, curve) in enumerate(list(curves.items())[:_MOST_CURVES]):
        style = {"color": look(place).colour, "marker": look(place).marker, "label": name}
        radii = sorted(curve.keys() - {HUGE_EPSILON})
        axes["ra"].plot([255 * r for r in radii], [curve[r] for r in radii], **style)
    title = "RA against ε: L∞ PGD-20 on a sample of the test images"
    if len(curves) > _MOST_CURVES:
        title += f"; the first {_MOST_CURVES} of {len(curves)} models"
    axes["ra"].set(title=title, ylim=(0, 100))
    legend(figure)
    figure.savefig(file := io.BytesIO(), format="png", dpi=130)
    return file.getvalue()


def _curves(checks: Sequence[Row]) -> dict[str, dict[float, float]]:
    curves: dict[str, dict[float, float]] = {}
    for row in (row for row in checks if row["attack"] == "pgd"):
        curve = curves.setdefault(f"{_label(row)}, {row['images']:,} images", {0: row["sa"]})
        curve[row["epsilon"]] = row["ra"]
    return curves


def _percent(score: float | None) -> str:
    return "-" if score is None or math.isnan(score) else f"{score:.1f}"


def _label(row: Row) -> str:
    return model_text(row["trial"], row["test_bn"])
