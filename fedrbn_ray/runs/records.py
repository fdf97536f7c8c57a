"""A planned trial, and who is told of its progress. Plain data, which needs no torch."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fedrbn_ray.config.schema import Settings
from fedrbn_ray.datasets.partition import Partition
from fedrbn_ray.federated.initial_weights import InitialWeights
from fedrbn_ray.federated.reports import FinalReport, RoundCost, RoundReport
from fedrbn_ray.models.quirks import Footprint, ModelQuirks


class Point(NamedTuple):
    """A configuration in the sweep. Several may share one trial."""

    settings: dict[str, Any]  # With None for those that its method does not read.
    test_bn: str | None  # Which of the trial's results it has.


class LeftOut(NamedTuple):
    method: str
    cause: str


@dataclass(frozen=True, kw_only=True)
class Trial:
    name: str
    settings: Settings
    effective: dict[str, Any]  # The settings, with None for those that cannot change the result.
    points: tuple[Point, ...]
    users: int
    at_users: int
    unseen_users: int = 0  # Besides `users`.
    malicious_users: int = 0  # Among them.
    model_copies: int = 0  # How often the server holds a round's models, if it needs them.
    cost: RoundCost
    footprint: Footprint
    extendable: bool  # Its first rounds do not depend on how many there are.
    quirks: ModelQuirks = field(default_factory=ModelQuirks)
    start: InitialWeights | None = None
    notes: tuple[str, ...] = ()  # For its results.
    partition: Partition | None = None

    @property
    def test_bns(self) -> list[str | None]:
        return list(dict.fromkeys(point.test_bn for point in self.points))

    @property
    def code(self) -> tuple[str, ...]:
        return self.settings.code

    @property
    def macs(self) -> int:
        return self.cost.macs

    @property
    def work(self) -> int:
        return self.macs * self.settings.rounds


class Placement(NamedTuple):
    """Where a client runs, as it sees it."""

    node: str
    pid: int
    cpus: float
    gpus: float
    gpu_ids: list[str]
    device: str
    device_name: str
    threads: int


@dataclass(frozen=True, kw_only=True)
class Finished(FinalReport):
    """A trial's test, with the digests of the weights that its driver has stored."""

    weights: str
    files: dict[str, str]


class Observer:
    def on_start(self, trial: Trial) -> None: ...

    def on_round(self, trial: Trial, report: RoundReport) -> None: ...

    def on_notice(self, trial: Trial, notice: str) -> None: ...

    def on_finish(self, trial: Trial, report: Finished, actors: list[Placement]) -> None: ...

    def on_stop(self, trial: Trial, round_: int) -> None: ...

    def on_failure(self, trial: Trial, cause: str, traceback: str = "") -> None: ...
