"""The product against a serial PyTorch loop, Flower and Foolbox, in turns, on this machine."""

import argparse
import os
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import torch
from rich.console import Console
from rich.table import Table

from benchmarks import contenders
from benchmarks.contenders import Job, Outcome
from benchmarks.measure import ROOT, product_rates
from fedrbn_ray.backends.sizing import local_node

JOBS = {
    # The paper's Digits job on the built-in domains: 50 users of 111 images, 10 of them AT.
    "standard": Job(
        {"model": "digit-net", "users_per_domain": 10, "max_train": 1110, "lr": 0.01}
        | {"rounds": 2, "warmup_rounds": 0, "eval_every": 1, "max_test": 10}
    ),
    # No nn.Sequential: 4 users of 64 images, all of them AT.
    "resnet": Job(
        {"model": "cifar-resnet18", "image_size": 32, "method": "fatbn", "attack_steps": 10}
        | {"users_per_domain": 4, "max_train": 256, "at_ratio": 1, "lr": 0.01}
        | {"rounds": 2, "eval_every": 0, "max_test": 8},
        noise=500,
    ),
    "sweep": Job({}, space="lambda"),
    # A default run is trained once, and then attacked by PGD-100 from 5 starts.
    "evaluate": Job({}),
}
Contenders = dict[str, Callable[[Job, Path], Outcome]]


class Turn(NamedTuple):
    """Every contender, once. Ratios are taken within a turn, as a machine's speed drifts."""

    rate: float
    outcomes: dict[str, Outcome]


def _contenders(
    job: Job, device: str, arguments: argparse.Namespace, console: Console
) -> Contenders:
    """The product with its own defaults comes first."""
    cores = int(local_node().cpus)
    serial = partial(contenders.serial, threads=cores)
    ours = partial(contenders.product, backend=arguments.backend)
    chosen: Contenders = {"fedrbn-ray": ours, "serial loop": serial}
    if job.space or arguments.serial_only or arguments.backend == "local":
        return chosen
    flower = arguments.flower.absolute()
    if cause := contenders.why_not_flower(flower):
        console.print(f"Flower is left out: {cause}.")
    else:
        actors = min(cores, 4) if device == "cuda" else cores
        chosen["Flower"] = partial(contenders.flower, python=flower, actors=actors)
    if device == "cpu":
        return chosen | {"fedrbn-ray, 1 actor": partial(contenders.product, actors=1)}
    return chosen | {
        f"fedrbn-ray, {n} on a GPU": partial(contenders.product, actors=n, gpus_per_actor=1 / n)
        for n in (1, 2, 4, 8)
        if n <= cores
    }


def _attackers(job: Job, folder: Path, backend: str) -> Contenders:
    contenders.product(job, folder, backend=backend)
    run, cores = folder / "run", int(local_node().cpus)
    return {
        "fedrbn-ray": partial(contenders.evaluate, run=run, backend=backend),
        "Foolbox": partial(contenders.foolbox, run=run, threads=cores),
    }


def _turn(job: Job, chosen: Contenders, device: str, backwards: bool, console: Console) -> Turn:
    rates, outcomes = [], {}
    for name in reversed(chosen) if backwards else chosen:
        library, rate = max(product_rates(device).items(), key=lambda each: each[1])
        rates.append(rate)
        with tempfile.TemporaryDirectory() as folder:
            outcomes[name] = outcome = chosen[name](
                job.with_data(Path(folder, "data")), Path(folder)
            )
        console.print(
            f"{name}: {outcome.seconds:.1f} s, after {library} at {rate / 1e9:.1f}e9 MACs/s"
        )
    return Turn(max(rates), outcomes)


def _spread(values: Iterable[float | None], form: str) -> str:
    known = [value for value in values if value is not None]
    if len(known) < 2:
        return f"{known[0]:{form}}" if known else ""
    return f"{median(known):{form}} ({min(known):{form}} to {max(known):{form}})"


def _table(job: Job, names: list[str], turns: list[Turn]) -> Table:
    whole = "model" not in job.settings  # The command is timed, and not its rounds.

    def time(outcome: Outcome) -> float:
        return outcome.seconds if whole else outcome.round_seconds

    def mean_score(outcome: Outcome, which: int) -> float:
        return sum(scores[which] for scores in outcome.scores) / len(outcome.scores)

    def whole_ratio(outcome: Outcome, turn: Turn) -> float | None:
        theirs, own = outcome.whole_seconds, turn.outcomes[ours].whole_seconds
        return theirs and own and theirs / own

    ours = names[0]
    macs = turns[0].outcomes[ours].macs or 0
    columns: dict[str, tuple[str, Callable[[Outcome, Turn], float | None]]] = {
        "seconds" if whole else "seconds training": (".1f", lambda o, _: time(o)),
        "times ours": (".2f", lambda o, turn: time(o) / time(turn.outcomes[ours])),
    }
    if job.settings.get("eval_every") == 1:
        columns["whole round"] = ".1f", lambda o, _: o.whole_seconds
        columns["whole, times ours"] = ".2f", whole_ratio
    columns["peak GB"] = ".2f", lambda o, _: o.peak_bytes / 1e9
    if job.space:
        columns["mean worst RA"] = ".1f", lambda o, _: mean_score(o, 2)
    if whole:
        columns["mean RA"] = ".1f", lambda o, _: mean_score(o, 0)
        columns["mean SA"] = ".1f", lambda o, _: mean_score(o, 1)
    else:
        columns["effective share of the rate"] = (
            ".0%",
            lambda o, turn: macs / o.round_seconds / turn.rate,
        )
        columns["orchestration"] = ".1%", lambda o, _: o.orchestration
    table = Table("", *columns, box=None)
    for name in names:
        cells = (_spread((f(t.outcomes[name], t) for t in turns), s) for s, f in columns.values())
        table.add_row(name, *cells)
    return table


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--job", choices=JOBS, help="default: all")
    parser.add_argument("--backend", choices=("ray", "local"), default="ray", help="the product's")
    parser.add_argument("--serial-only", action="store_true", help="no contender but that loop")
    parser.add_argument("--turns", type=int, default=3, help="default: 3")
    parser.add_argument("--rounds", type=int, help="2 or more, in place of the job's own")
    parser.add_argument("--images", type=int, help="fewer images a domain, for a quick look")
    parser.add_argument("--flower", type=Path, default=ROOT / ".venv-flower/bin/python")
    arguments = parser.parse_args()
    if arguments.turns < 1 or (arguments.rounds is not None and arguments.rounds < 2):
        parser.error("--turns must be 1 or more, and --rounds 2 or more")
    changes = {"rounds": arguments.rounds}
    changes |= dict.fromkeys(("max_train", "max_val", "max_test"), arguments.images)

    console = Console(width=190, markup=False, highlight=False)
    # The baselines use one GPU, so the product gets no more.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.getenv("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    torch.set_num_threads(int(local_node().cpus))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for name in [arguments.job] if arguments.job else JOBS:
        settings = JOBS[name].settings | {k: v for k, v in changes.items() if v is not None}
        job = replace(JOBS[name], settings=settings)
        console.print(f"\nThe {name} job, on {device} with {local_node().cpus:g} cores")
        with tempfile.TemporaryDirectory() as folder:
            if name == "evaluate":
                chosen = _attackers(job, Path(folder), arguments.backend)
            else:
                chosen = _contenders(job, device, arguments, console)
            turns = [_turn(job, chosen, device, n % 2 > 0, console) for n in range(arguments.turns)]
        console.print(
            f"\nMatrix products: {_spread((t.rate / 1e9 for t in turns), '.1f')}e9 MACs/s"
        )
        console.print(_table(job, list(chosen), turns))


if __name__ == "__main__":
    main()
