"""What passes between the server and its clients. Every request is complete in itself, so a
client holds nothing that could be lost."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

from fedrbn_ray.config.attack import Attack
from fedrbn_ray.datasets.users import Rows, User
from fedrbn_ray.federated.reports import AttackResult, Outcome
from fedrbn_ray.federated.spec import TrialSpec
from fedrbn_ray.methods.views import UserInfo
from fedrbn_ray.models.arrays import Arrays
from fedrbn_ray.models.dual_bn import Statistics


@dataclass(frozen=True)
class Broadcast:
    """The part of a request that is the same for every user."""

    spec: TrialSpec
    shared: Arrays
    round: int
    extras: Arrays = field(default_factory=dict)
    # The shared tensors that do not train. A back end sends the same arrays only once.
    frozen: Arrays = field(default_factory=dict)
    source: "Broadcast | None" = None  # Of a transfer attack, if it is another trial.

    @classmethod
    def of(cls, spec: TrialSpec, shared: Arrays, round_: int, frozen: Sequence[str]) -> "Broadcast":
        apart = {name: shared[name] for name in frozen}
        rest = {name: array for name, array in shared.items() if name not in apart}
        return cls(spec, rest, round_, frozen=apart)


@dataclass(frozen=True)
class TrainTask:
    user: User
    info: UserInfo
    local: Arrays
    kept: Arrays  # The method's own state, which is no part of the user's model.
    weight: float  # In the mean over users.
    calibrate: bool
    cost: float
    extras: Arrays = field(default_factory=dict)


@dataclass(frozen=True)
class EvalTask:
    user: User
    local: Arrays
    split: Literal["val", "test"]
    bn: Statistics
    example: bool = False  # Send the first image back.

    @property
    def cost(self) -> float:
        return len(getattr(self.user, self.split))


@dataclass(frozen=True)
class JoinTask:
    user: User
    local: Arrays

    @property
    def cost(self) -> float:
        return len(self.user.train)


@dataclass(frozen=True)
class AttackTask:
    job: str
    user: int
    rows: Rows
    local: Arrays
    bn: Statistics
    attack: Attack
    source: tuple[Arrays, Statistics] | None = None  # A transfer attack's `local` and `bn`.
    own: str | None = None  # The `file.py:name` of an attack of the user's own.


class UserUpdate(NamedTuple):
    local: Arrays
    kept: Arrays
    extras: Arrays
    model: Arrays  # Empty, unless the method needs it.
    losses: dict[str, float]
    work: Counter[str]
    seconds: float
    summed: bool = True  # A huge or non-finite model is in no sum, and is left to the aggregator.


@dataclass(frozen=True)
class Update:
    """One client's answer: a single sum for all of its users, and the little else of each."""

    partial_sum: Arrays
    users: dict[int, UserUpdate]
    drift: Arrays  # The same sum of the changes to frozen parameters, for any that changed.


class Clients(Protocol):
    """Whatever does the users' work: one `Client`, or a pool of actors that hold one each."""

    def train(self, broadcast: Broadcast, tasks: Sequence[TrainTask]) -> list[Update]: ...

    def evaluate(self, broadcast: Broadcast, tasks: Sequence[EvalTask]) -> dict[int, Outcome]: ...

    def estimate_bn(self, broadcast: Broadcast, tasks: Sequence[JoinTask]) -> dict[int, Arrays]: ...

    def attack(
        self, broadcast: Broadcast, tasks: Sequence[AttackTask]
    ) -> Iterable[AttackResult]: ...
