"""Draws docs/cost.png from the files beside it: python results/cost_figure.py"""

from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

HERE = Path(__file__).parent
# The file and rows of each point, an ST user's passes for an image, and its label's offset.
POINTS = {
    "FATBN": ("carry-digits", "method == 'fatbn' and at_ratio == 0.2", 3, (9, -3)),
    "fatbn-carry": ("carry-digits", "method == 'fatbn-carry'", 3, (-18, 13)),
    "fatbn-fgsm": ("beyond", "method == 'fatbn-fgsm' and at_ratio == 0.2", 4, (9, -11)),
    "FedRBN, λ = 1": ("lambda", "method == 'fedrbn' and `lambda` == 1", 4, (9, -3)),
    "FedRBN, λ = 0.5": ("lambda", "method == 'fedrbn' and `lambda` == 0.5", 6, (9, -3)),
    "all users AT": ("carry-digits", "at_ratio == 1", 20, (-48, 13)),
}

figure = Figure(figsize=(6.4, 3.3), layout="constrained")
panel = figure.add_subplot(xscale="log", xlim=(2.5, 23), ylim=(50, 65))
for name, (file, rows, passes, offset) in POINTS.items():
    ra = pd.read_csv(HERE / f"{file}.csv").query(rows)["ra"]
    colour = "tab:red" if name == "fatbn-carry" else "0.25"
    panel.errorbar(passes, ra.mean(), ra.std(), fmt="o", capsize=3, color=colour)
    panel.annotate(name, (passes, ra.mean()), offset, textcoords="offset points", color=colour)
panel.axhline(ra.mean(), linestyle=":", color="0.5", zorder=0)
panel.set_xticks([3, 4, 6, 10, 20], ["3", "4", "6", "10", "20"])
panel.set_xticks([], minor=True)
panel.set(xlabel="cost of an image to an ST user, in forward passes", ylabel="RA under PGD-7 (%)")
panel.spines[["top", "right"]].set_visible(False)
figure.savefig(HERE.parent / "docs/cost.png", dpi=130)
