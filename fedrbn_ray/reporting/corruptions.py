"""Dozens of corruptions make one row of a table: their mean."""

from collections.abc import Mapping, Sequence
from math import nan
from statistics import fmean
from typing import Any

from fedrbn_ray.config.catalogue import CORRUPTIONS
from fedrbn_ray.config.wording import attack_text
from fedrbn_ray.runs.files import Row
from fedrbn_ray.utils.grouping import grouped


def corruptions_text(rows: Sequence[Mapping[str, Any]]) -> str:
    """Names a set of corruptions. No two sets share a name, and so none share a column."""
    rows = sorted(rows, key=lambda row: (CORRUPTIONS.index(row["corruption"]), row["severity"]))
    severities = {
        same[0]["corruption"]: ", ".join(f"{row['severity']:.0f}" for row in same)
        for same in grouped(rows, lambda row: row["corruption"])
    }
    return " and ".join(
        f"{f'{len(names)} corruptions' if len(names) == len(CORRUPTIONS) else ', '.join(names)} "
        f"at severity {severities[names[0]].replace('1, 2, 3, 4, 5', '1 to 5')}"
        for names in grouped(severities, severities.get)
    )


def named_rows(rows: Sequence[Row]) -> list[tuple[str, Row]]:
    """Returns rows of evaluations.csv with their attacks' names, and corruptions as their mean."""

    def key(row: Row) -> object:
        model = (str(row[name]) for name in ("trial", "test_bn", "code", "test_samples"))
        return (*model,) if row["attack"] == "corruptions" else id(row)

    named = []
    for same in grouped(rows, key):
        if (first := same[0])["attack"] != "corruptions":
            named.append((attack_text(first), first))
            continue
        scores = (name for name in ("ra", "unseen_ra") if first[name] is not None)
        means = {name: fmean(row[name] for row in same) for name in scores}
        named.append((corruptions_text(same), first | means | {"worst_ra": nan, "worst_of": ""}))
    return named
