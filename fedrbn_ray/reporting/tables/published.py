"""Published figures, such as Hong et al.'s in `published.csv`, and whether a run follows them."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from fedrbn_ray.config.catalogue import DOMAINS, benchmark_of
from fedrbn_ray.config.domains import to_column
from fedrbn_ray.config.request import resolve
from fedrbn_ray.config.wording import value_text
from fedrbn_ray.reporting.configurations import AT_SETTING, Configuration

_TITLES = {"digits": "Digits", "domainnet": "DomainNet"}
_PAPER_CLASSES = 10

# Zhu et al., "Combating Exacerbated Heterogeneity for Robust Models in Federated Learning", 2023.
_SFAT = {
    "clean": {"fatavg": 58.13, "sfat": 63.36},
    "FGSM at ε=8/255": {"fatavg": 40.06, "sfat": 44.82},
    "PGD-20 (step 0.25ε) at ε=8/255": {"fatavg": 32.56, "sfat": 37.14},
    "CW-30 (step 0.25ε) at ε=8/255": {"fatavg": 30.88, "sfat": 33.39},
    "AutoAttack at ε=8/255": {"fatavg": 29.17, "sfat": 31.66},
}
SFAT_NOTE = (
    "Published: Zhu et al., ICLR 2023, whose code trains on all 50,000 images and chooses its "
    "round on the test set. We choose it on 1,000 that we hold out."
)
_CIFAR10 = "airplane automobile bird cat deer dog frog horse ship truck"


class Row(NamedTuple):
    """A row of one of the paper's tables."""

    method: str
    lambda_: float | None
    test_bn: str | None


def column_of(config: Configuration) -> str | None:
    """Returns which of the paper's three AT settings this is: `all`, `20%` or `first`."""
    first = to_column(config.domains[:1], config.domains)
    columns = {(1, first): "first", (1, "all"): "all", (0.2, "all"): "20%"}
    if config.demoting_budgets or config.unseen_users or config.malicious:
        return None
    return columns.get(config.values(AT_SETTING))


def row_of(config: Configuration) -> Row:
    method, lambda_, bn, weights = config.values(("method", "lambda", "test_bn", "weights"))
    return Row(method, lambda_, "adv-uniform" if (bn, weights) == ("adv", "uniform") else bn)


@cache
def published(table: str, benchmark: str) -> dict[Row, dict[str, Any]]:
    """Returns the paper's figures by row and then by column, in its order."""
    frame = pd.read_csv(Path(__file__).with_name("published.csv"), dtype=str, keep_default_na=False)
    frame = frame[(frame["table"] == table) & (frame["dataset"] == benchmark)]
    rows: dict[Row, dict[str, Any]] = {}
    for line in frame.to_dict("records"):
        dual = line["method"] in ("fedrbn", "fatavg-dbn")
        bn = "adv-uniform" if line["weights"] == "uniform" else line["test_bn"] or "adv"
        lambda_ = float(line["lambda"]) if line["lambda"] else None
        row = Row(line["method"], lambda_, bn if dual else None)
        column = line["at_users"] if line["at_users"] in ("all", "20%") else "first"
        rows.setdefault(row, {})[column] = line
    return rows


def follows_the_paper(config: Configuration) -> bool:
    benchmark = benchmark_of(config.domains)
    return bool(benchmark) and not any(_differences([config], str(benchmark)))


def comparison_notes(configs: Sequence[Configuration]) -> Iterator[str]:
    """On data that is not the paper's at all, there is nothing to say."""
    if not (benchmark := benchmark_of(configs[0].domains)):
        return
    if any(map(follows_the_paper, configs)):
        caveat = (
            " Its 20% may have had AT users in three domains only, as its first figure suggests."
        )
        yield (
            f"Published: Hong et al., AAAI 2023, on {_TITLES[benchmark]}. "
            "The paper chose its round by another validation score, and its code departs from "
            "fedrbn-ray in other ways, which the latter's manual lists."
            + (caveat if benchmark == "digits" and "20%" in map(column_of, configs) else "")
        )
    if differences := "; ".join(_differences(configs, benchmark)):
        yield f"Nothing published is shown where the settings differ, ours first: {differences}."


def _differences(configs: Sequence[Configuration], benchmark: str) -> Iterator[str]:
    if configs[0].domains != list(DOMAINS[benchmark]):
        yield f"domains {', '.join(configs[0].domains)} vs {', '.join(DOMAINS[benchmark])}"
    paper = _protocol(preset=benchmark, threat_model="released")
    if len(configs[0].classes) != _PAPER_CLASSES:
        yield f"classes {len(configs[0].classes)} vs {_PAPER_CLASSES}"
    pool = min(domain["pool"] for domain in configs[0].data["domains"].values())
    if pool < paper["pool_images"]:
        yield f"smallest domain's pool {pool} vs {paper['pool_images']}"
    in_the_table = {*AT_SETTING, "method", "lambda", "test_bn", "weights"}
    if paper["normalize"] == "none" and all(c.settings["normalize"] == "none" for c in configs):
        in_the_table.add("threat_model")  # The two are the same on unscaled images.
    yield from _departures(configs, paper, in_the_table)


def sfat_figures(config: Configuration) -> dict[str, float]:
    """Returns SFAT's figures for this method by attack, if the data and the settings are its."""
    method = config.settings["method"]
    sizes = [(domain["pool"], domain.get("test")) for domain in config.data["domains"].values()]
    is_cifar10 = (config.classes, sizes) == (_CIFAR10.split(), [(50_000, 10_000)])
    if not (is_cifar10 and method in _SFAT["clean"]):
        return {}
    theirs = _protocol(preset="cifar10-sfat", method=method)
    if any(_departures([config], theirs | {"method.k": 1, "method.local_bn": False})):
        return {}
    return {attack: figures[method] for attack, figures in _SFAT.items()}


@cache
def _protocol(**flags: str) -> dict[str, Any]:
    return resolve(dict(flags))[1][0].model_dump()


def _departures(
    configs: Sequence[Configuration], paper: Mapping[str, Any], besides: Collection[str] = ()
) -> Iterator[str]:
    """How often we validate is no part of a protocol."""
    for name in (name for name in paper if name not in {"data", "seed", "eval_every", *besides}):
        ours = dict.fromkeys(config.settings.get(name) for config in configs)
        if ours.keys() - {None, paper[name]}:
            texts = (value_text(name, value) for value in ours if value is not None)
            yield f"{name} {' or '.join(texts)} vs {value_text(name, paper[name])}"
