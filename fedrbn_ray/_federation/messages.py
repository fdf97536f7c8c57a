"""What passes between the server and its clients. Every request is complete in itself, so a
client holds nothing that could be lost."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from fedrbn_ray._data.users import Rows, User
from fedrbn_ray._federation.recipe import Recipe
from fedrbn_ray._methods.base import UserInfo
from fedrbn_ray._models.dual_bn import Statistics
from fedrbn_ray._models.network import Arrays
from fedrbn_ray._records import Score
from fedrbn_ray._settings.attacks import Attack


@dataclass(frozen=True)
class Broadcast:
    """The part of a request that is the same for every user."""

    recipe: Recipe
    shared: Arrays
    round: int


@dataclass(frozen=True)
class TrainTask:
    user: User
    info: UserInfo
    local: Arrays
    kept: Arrays  # The method's own state, which is no part of the user's model.
    weight: float  # In the mean over users.
    calibrate: bool
    cost: float


@dataclass(frozen=True)
class EvalTask:
    user: User
    local: Arrays
    split: Literal["val", "test"]
    bn: Statistics

    @property
    def cost(self) -> float:
        return len(getattr(self.user, self.split))


@dataclass(frozen=True)
class AttackTask:
    job: str
    user: int
    rows: Rows
    local: Arrays
    bn: Statistics
    attack: Attack


class Verdict(NamedTuple):
    """For each image of a task: whether it is classified right, clean and after every restart."""

    job: str
    user: int
    clean: list[bool]
    attacked: list[bool]
    warnings: set[str]


@dataclass(frozen=True)
class Update:
    """One client's answer: a single sum for all of its users, and what each of them keeps."""

    partial_sum: Arrays
    local: dict[int, Arrays]
    kept: dict[int, Arrays]
    losses: dict[int, dict[str, float]]
    epoch_seconds: float


class Clients(Protocol):
    """Whatever does the users' work: one `Client`, or a pool of actors that hold one each."""

    def train(self, broadcast: Broadcast, tasks: Sequence[TrainTask]) -> list[Update]: ...

    def evaluate(self, broadcast: Broadcast, tasks: Sequence[EvalTask]) -> dict[int, Score]: ...
