"""Prints carry.csv from runs of carry*.yaml: python results/carry_table.py RUN ..."""

import sys

import numpy as np
import pandas as pd

from fedrbn_ray.reporting.results import gather
from fedrbn_ray.reporting.samples import samples
from fedrbn_ray.reporting.uncertainty import difference, weighted

SHARES = np.arange(-100, 301) / 100


def interval(name, first, second):
    found = difference(first, second)
    ends = found.mean - found.margin(), found.mean + found.margin()
    return {name: found.mean, f"{name}_from": ends[0], f"{name}_to": ends[1]}


def gap_closed(fatbn, carry, all_at):
    """In percent, with Fieller's interval: every share of the gap that a paired test accepts."""

    def accepted(share):
        mixed = [weighted(pair, (1 - share, share)) for pair in zip(fatbn, all_at, strict=True)]
        found = difference(carry, mixed)
        return abs(found.mean) <= found.margin()

    shares = [100 * share for share in SHARES if accepted(share)]
    bounded = shares and not (accepted(SHARES[0]) or accepted(SHARES[-1]))
    low, high = (shares[0], shares[-1]) if bounded else (None, None)
    share = 100 * difference(carry, fatbn).mean / difference(all_at, fatbn).mean
    return {"gap_closed": share, "gap_closed_from": low, "gap_closed_to": high}


def table(run):
    configs = {c.values(("method", "at_ratio")): c for c in gather([run]).configs}
    fatbn, all_at = configs.pop(("fatbn", 0.2)), configs.pop(("fatbn", 1))
    for (method, _), carry in sorted(configs.items()):
        yield from rows_of(method, {"fatbn": fatbn, "carry": carry, "all_at": all_at})


def rows_of(method, configs):
    seeds = sorted(configs["carry"].by_seed)
    scored = {
        name: [samples(config.by_seed[seed], config.attack) for seed in seeds]
        for name, config in configs.items()
    }
    for measure in scored["carry"][0]:
        sides = {name: [seed[measure] for seed in scored[name]] for name in configs}
        row = {"data": configs["carry"].settings["data"], "method": method}
        row |= {"measure": measure, "seeds": len(seeds)}
        for name, side in sides.items():
            scores = pd.Series([seed.score for seed in side])
            row |= {name: scores.mean(), f"{name}_std": scores.std()}
        row |= interval("carry_less_fatbn", sides["carry"], sides["fatbn"])
        row |= interval("carry_less_all_at", sides["carry"], sides["all_at"])
        yield row if measure == "SA" else row | gap_closed(**sides)


if __name__ == "__main__":
    rows = [row for run in sys.argv[1:] for row in table(run)]
    pd.DataFrame(rows).round(3).to_csv(sys.stdout, index=False)
