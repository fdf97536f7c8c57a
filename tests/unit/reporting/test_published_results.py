"""docs/results.md against the per-seed files that its tables come from."""

import re
import runpy

import pandas as pd
import pytest
from support import ROOT

from fedrbn_ray.reporting.uncertainty import Sample

PAGE = (ROOT / "docs/results.md").read_text(encoding="utf-8")
SPREAD = r"\d+\.\d ± \d+\.\d"


def spreads(path, ra):
    """Each point's RA, or worst RA, and SA over seeds, as a table shows them."""
    rows = pd.read_csv(path, dtype={"test_bn": str})
    if ra not in rows:  # Differences, or validation scores.
        return
    scores, rows = [ra, "sa"], rows.fillna({"test_bn": ""})
    if "unseen_ra" in rows and rows["unseen_ra"].notna().all():  # Over the domains left out.
        scores = ["unseen_ra", "unseen_sa"]
    rows["point"] = rows["trial"].str.replace(r"_seed=\d+|_unseen_domains=.*", "", regex=True)
    by_seed = rows.groupby(["point", "test_bn", "seed"])[scores].mean()
    for _, seeds in by_seed.groupby(["point", "test_bn"]):
        yield tuple(f"{seeds[s].mean():.1f} ± {seeds[s].std():.1f}" for s in scores)


def test_every_ra_and_sa_in_a_table_is_in_a_file_that_its_section_links():
    checked = 0
    for section in PAGE.split("\n## "):
        names = set(re.findall(r"\]\(\.\./(results/[\w-]+\.csv)\)", section))
        ra = "worst_ra" if "worst RA | SA |" in section else "ra"
        measured = {pair for name in names for pair in spreads(ROOT / name, ra)}
        shown = re.findall(rf"\| ({SPREAD}) \| ({SPREAD}) (?=\|)", section)
        assert set(shown) <= measured, section.partition("\n")[0]
        means = {tuple(each.partition(" ")[0] for each in pair) for pair in measured}
        assert set(re.findall(r"\| (\d+\.\d) / (\d+\.\d)", section)) <= means
        checked += 2 * len(shown)
    assert 0 < checked == len(re.findall(rf"\| {SPREAD}", PAGE))


def test_each_table_of_one_seed_is_the_file_linked_before_it():
    tables = [part for part in PAGE.split("](../results/") if "| GMACs |" in part]
    assert tables
    for part in tables:
        rows = pd.read_csv(ROOT / "results" / part.partition(")")[0])
        shown = re.findall(r"\| ([\d.]+) \| ([\d.]+) \| ([\d.]+) \| (\d+) \|", part)
        assert sorted(shown) == sorted(
            (f"{row.ra:.1f}", f"{row.sa:.1f}", f"{row.worst_ra:.1f}", f"{row.macs / 1e9:.0f}")
            for row in rows.itertuples()
        )


def test_the_share_of_the_gap_has_fiellers_interval():
    gap_closed = runpy.run_path(str(ROOT / "results/carry_table.py"))["gap_closed"]
    # The gap is 10 on every seed, so the interval is Student's: 90 ± 4.303 · 10 / √3.
    scores = [40, 41, 42], [48, 50, 52], [50, 51, 52]
    found = gap_closed(*([*map(Sample, side)] for side in scores))
    assert [*found.values()] == pytest.approx([90, 66, 114])
    unclear = gap_closed(*([*map(Sample, side)] for side in (*scores[:2], [50, 31, 52])))
    assert unclear["gap_closed_from"] is None
