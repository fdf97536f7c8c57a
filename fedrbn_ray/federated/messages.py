"""What passes between the server and its clients. Every request is complete in itself, so a
client holds nothing that could be lost."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, Protocol, TypeVar

from fedrbn_ray.datasets.users import Rows, User
from fedrbn_ray.federated.batches import Batches
from fedrbn_ray.federated.spec import TrialSpec
from fedrbn_ray.methods.views import UserInfo
from fedrbn_ray.models.arrays import Arrays
from fedrbn_ray.models.network import Network

T = TypeVar("T")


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
class Task(ABC, Generic[T]):
    """Any work but training, on some of one user's images. A new kind needs only a subclass."""

    user: int
    rows: Rows
    local: Arrays

    @property
    def cost(self) -> float:
        return len(self.rows)

    @abstractmethod
    def run(self, f: Network, sent: Broadcast, batches: Batches) -> T:
        """Returns the result. `f` holds the user's model."""


class UserUpdate(NamedTuple):
    local: Arrays
    kept: Arrays
    extras: Arrays
    model: Arrays  # Empty, unless the method needs it.
    losses: dict[str, float]
    work: Counter[str]
    seconds: float
    summed: bool = True  # Whether its client's sum has this model, and not a forged or broken one.


@dataclass(frozen=True)
class Update:
    """One client's answer: a single sum for all of its users, and the little else of each."""

    partial_sum: Arrays
    users: dict[int, UserUpdate]
    drift: Arrays  # The same sum of the changes to frozen parameters, for any that changed.


def by_user(updates: Sequence[Update]) -> dict[int, UserUpdate]:
    """Returns the users' results in the order of their ids, whichever client had them."""
    results = {k: each for update in updates for k, each in update.users.items()}
    return {k: results[k] for k in sorted(results)}


class Executor(Protocol):
    """Whatever does the users' work: one `Client`, or a pool of actors that hold one each."""

    def train(self, broadcast: Broadcast, tasks: Sequence[TrainTask]) -> list[Update]: ...

    def map(
        self, broadcast: Broadcast, tasks: Sequence[Task[T]], singly: bool = False
    ) -> Iterator[tuple[int, T]]:
        """Yields each task's user and result, in any order. `singly` yields each as it ends."""
