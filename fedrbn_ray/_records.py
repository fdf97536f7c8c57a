"""What the runtime tells the reports. Plain data, so that reports need neither torch nor Ray."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from fedrbn_ray._settings.schema import Settings

FORMAT_VERSION = 1
MANIFEST, CHECKPOINTS = "manifest.json", "checkpoints"
# Settings that a stored run may lack, with the value that it ran under.
LATER_SETTINGS = {
    "precision": "float32",
    "label_skew": "none",
    "label_concentration": 0.5,
    "classes_per_user": 2,
    "local_epochs": 1,
    "lr_schedule": "constant",
    "momentum": 0.0,
    "weight_decay": 0.0,
}
# The same for a point or a result, where a setting that is not read is None.
LATER_SETTINGS_READ = LATER_SETTINGS | {"label_concentration": None, "classes_per_user": None}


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
    image_costs: tuple[int, int]  # The MACs of one image, for an ST user and an AT user.
    weight_bytes: int
    extendable: bool  # Its first rounds do not depend on how many there are.

    @property
    def test_bns(self) -> list[str | None]:
        return list(dict.fromkeys(point.test_bn for point in self.points))

    @property
    def code(self) -> list[str]:
        """The method and the model, of which either may be the user's own."""
        return [self.settings.method, self.settings.model]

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

    def metrics(self) -> dict[str, float]:
        """By their columns in rounds.csv."""
        times = {"train_seconds": self.train_seconds, "epoch_seconds": self.epoch_seconds}
        losses = {f"{name}_loss": loss for name, loss in self.losses.items()}
        val = {"val_ra": self.val.ra, "val_sa": self.val.sa} if self.val else {}
        return {name: round(seconds, 4) for name, seconds in times.items()} | losses | val

    @classmethod
    def from_row(cls, row: Mapping[str, str]) -> "RoundReport":
        losses = {
            k.removesuffix("_loss"): float(v) for k, v in row.items() if k.endswith("_loss") and v
        }
        val = Score(float(row["val_ra"]), float(row["val_sa"])) if row["val_ra"] else None
        train_seconds, epoch_seconds = float(row["train_seconds"]), float(row["epoch_seconds"])
        return cls(int(row["round"]), train_seconds, losses, val, epoch_seconds)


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

    def metrics(self) -> dict[str, float]:
        return {
            f"test_{name}" + f"_{bn}" * (len(self.tests) > 1): score
            for bn, tested in self.tests.items()
            for name, score in tested.test._asdict().items()
        }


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

    def on_stop(self, trial: Trial, round_: int, /) -> None: ...

    def on_failure(self, trial: Trial, cause: str) -> None: ...
