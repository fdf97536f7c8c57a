"""What the runtime tells the reports. Plain data, so that reports need neither torch nor Ray."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from fedrbn_ray._settings.schema import Settings

FORMAT_VERSION = 1
MANIFEST, CHECKPOINTS = "manifest.json", "checkpoints"
# Settings that a stored run may lack, with the value that it ran under.
LATER_SETTINGS = {"precision": "float32"}


class Score(NamedTuple):
    """In percent."""

    ra: float
    sa: float


class Point(NamedTuple):
    """A point of the space. Several may be answered by one trial."""

    settings: dict[str, Any]  # With None for those that its method does not read.
    test_bn: str | None  # Which of the trial's results it has.


class LeftOut(NamedTuple):
    method: str
    cause: str


@dataclass(frozen=True)
class Trial:
    name: str
    settings: Settings
    effective: dict[str, Any]  # The settings, with None for those that cannot change the result.
    points: tuple[Point, ...]
    users: int
    at_users: int
    macs: int
    paper_macs: int
    user_costs: tuple[int, ...]  # The MACs of each user in a typical round.
    padded_images: int
    forward_macs: int
    weight_bytes: int

    @property
    def test_bns(self) -> list[str | None]:
        return list(dict.fromkeys(point.test_bn for point in self.points))

    @property
    def work(self) -> int:
        return self.macs * self.settings.rounds


@dataclass(frozen=True)
class RoundReport:
    round: int
    train_seconds: float
    losses: dict[str, float]
    val: Score | None
    epoch_seconds: float = 0


class UserReport(NamedTuple):
    user: int
    domain: str
    role: str
    train_images: int
    test_images: int
    ra: float
    sa: float


class Tested(NamedTuple):
    val: Score | None
    test: Score
    users: list[UserReport]


class Alpha(NamedTuple):
    """The similarity weights: a row for each ST user, and a column for each AT user."""

    st_users: list[int]
    at_users: list[int]
    weights: Any  # A NumPy array: with thousands of users it has millions of entries.


@dataclass(frozen=True)
class FinalReport:
    round: int
    tests: dict[str | None, Tested]  # By test-time BN.
    alpha: Alpha | None
    notes: list[str]


class Placement(NamedTuple):
    """Where a client actor runs, as it sees it."""

    node: str
    pid: int
    cpus: float
    gpus: float
    gpu_ids: list[str]
    device: str
    device_name: str
    threads: int


class Observer(Protocol):
    def on_start(self, trial: Trial, /) -> None: ...

    def on_round(self, trial: Trial, report: RoundReport) -> None: ...

    def on_notice(self, trial: Trial, notice: str) -> None: ...

    def on_finish(self, trial: Trial, report: FinalReport, actors: list[Placement]) -> None: ...

    def on_failure(self, trial: Trial, cause: str) -> None: ...
