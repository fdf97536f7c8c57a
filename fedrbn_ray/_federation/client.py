"""The users' side of a round. One client plays many users in turn, on one copy of the network."""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fedrbn_ray._attacks.suite import make_attack
from fedrbn_ray._data.dataset import Dataset
from fedrbn_ray._errors import DivergedError
from fedrbn_ray._federation.batches import Batches
from fedrbn_ray._federation.epoch import local_epochs
from fedrbn_ray._federation.exact_sum import PartialSum
from fedrbn_ray._federation.messages import (
    AttackTask,
    Broadcast,
    EvalTask,
    TrainTask,
    Update,
    Verdict,
)
from fedrbn_ray._federation.recipe import Recipe
from fedrbn_ray._models.network import Arrays, Network
from fedrbn_ray._random import seed_globals
from fedrbn_ray._records import Score

# Fixed, since the attack's random start is drawn batch by batch.
_EVAL_BATCH = 128


def _right(logits: Tensor, y: Tensor, user: int) -> Tensor:
    # argmax would turn NaN into class 0, and so into a plausible score.
    if not logits.isfinite().all():
        raise DivergedError(f"user {user}'s predictions are not finite")
    return logits.argmax(1) == y


class Shift:
    """One client's part of a round. Users may be added to it until its update is taken."""

    def __init__(
        self, network: Callable[[], Network], batches: Batches, broadcast: Broadcast
    ) -> None:
        self._network, self._batches, self._broadcast = network, batches, broadcast
        f = network()
        self._shared = f.place(broadcast.shared)
        self._total = PartialSum(broadcast.shared, f.device)
        self._local: dict[int, Arrays] = {}
        self._kept: dict[int, Arrays] = {}
        self._losses: dict[int, dict[str, float]] = {}
        self._seconds = 0.0

    def train(self, tasks: Sequence[TrainTask]) -> None:
        for task in tasks:
            f = self._network()
            f.use_precision(self._broadcast.recipe.settings.precision)
            user, kept = task.user.id, f.place(task.kept)
            f.load(self._shared | f.place(task.local))
            start = time.perf_counter()
            sums = local_epochs(f, self._batches, self._broadcast, task, self._shared, kept)
            losses = {name: math.fsum(each.tolist()) / n for name, (each, n) in sums.items()}
            self._seconds += time.perf_counter() - start

            local = f.read(task.local)
            outputs = [np.array([*losses.values()]), *local.values()]
            if not all(np.isfinite(array).all() for array in outputs):
                raise DivergedError(f"user {user}'s loss or BN state is not finite")
            self._total.add(f.tensors(), task.weight)
            self._local[user], self._losses[user] = local, losses
            # A copy, since a method may keep a view of the network, which the next user changes.
            self._kept[user] = {
                name: tensor.numpy(force=True).copy() for name, tensor in kept.items()
            }

    def update(self) -> Update:
        return Update(self._total.arrays(), self._local, self._kept, self._losses, self._seconds)


class Client:
    def __init__(self, dataset: Dataset, device: torch.device | str = "cpu") -> None:
        self._dataset = dataset
        self._device = torch.device(device)
        self._batches = Batches(dataset, self._device)
        self._cached: tuple[Recipe, Network] | None = None

    def begin(self, broadcast: Broadcast) -> Shift:
        return Shift(partial(self._network, broadcast.recipe), self._batches, broadcast)

    def train(self, broadcast: Broadcast, tasks: Sequence[TrainTask]) -> list[Update]:
        shift = self.begin(broadcast)
        shift.train(tasks)
        return [shift.update()]

    def evaluate(self, broadcast: Broadcast, tasks: Sequence[EvalTask]) -> dict[int, Score]:
        f = self._network(broadcast.recipe)
        shared = f.place(broadcast.shared)
        scores = {}
        for task in tasks:
            f.load(shared | f.place(task.local))
            attacked, clean, y = self.predict(f, broadcast, task)
            ra, sa = (
                100 * int(_right(z, y, task.user.id).sum()) / len(y) for z in (attacked, clean)
            )
            scores[task.user.id] = Score(ra, sa)
        return scores

    @torch.no_grad()
    def predict(
        self, f: Network, broadcast: Broadcast, task: EvalTask
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The logits on a user's attacked images and on their clean ones, and the labels."""
        f.use_precision("float32")  # Coarse gradients would weaken the attack, and so raise RA.
        model = f.fixed(task.bn)  # The attack's target is the very model that predicts.
        recipe, rows = broadcast.recipe, getattr(task.user, task.split)
        key = task.split, task.user.id, broadcast.round
        attack = recipe.attack(self._device, *key)
        # For a network that draws noise even in evaluation mode.
        seed_globals(recipe.settings.seed, "network", *key)
        batches = []
        for images, y in self._batches(rows, _EVAL_BATCH):
            x = recipe.inputs(images, f)
            batches.append((model(attack(model, x, y)), model(x), y))
        attacked, clean, labels = map(torch.cat, zip(*batches, strict=True))
        return attacked, clean, labels

    def attack(self, broadcast: Broadcast, tasks: Sequence[AttackTask]) -> list[Verdict]:
        f = self._network(broadcast.recipe)
        return [self._attack(f, broadcast, task) for task in tasks]

    @torch.no_grad()
    def _attack(self, f: Network, broadcast: Broadcast, task: AttackTask) -> Verdict:
        """With the run's own attack, the first start repeats the run's test, draw for draw."""
        f.load(f.place(broadcast.shared | task.local))
        f.use_precision("float32")
        recipe, model, place = broadcast.recipe, f.fixed(task.bn), (task.user, broadcast.round)
        warnings: set[str] = set()
        purposes = ["test", *(f"restart {n}" for n in range(1, task.attack.restarts))]
        generators = (recipe.generator(self._device, purpose, *place) for purpose in purposes)
        first, *restarts = (make_attack(task.attack, each, warnings) for each in generators)
        seed_globals(recipe.settings.seed, "network", "test", *place)
        clean, attacked = [], []
        for images, y in self._batches(task.rows, _EVAL_BATCH):
            x = recipe.inputs(images, f)
            right = _right(model(first(model, x, y)), y, task.user)
            clean += _right(model(x), y, task.user).tolist()
            for again in restarts:
                if len(left := right.nonzero()[:, 0]):
                    right[left] = _right(model(again(model, x[left], y[left])), y[left], task.user)
            attacked += right.tolist()
        return Verdict(task.job, task.user, clean, attacked, warnings)

    def _network(self, recipe: Recipe) -> Network:
        # A method that took the module may have frozen or hooked it, which `load` would not undo.
        if self._cached is None or self._cached[0].id != recipe.id or self._cached[1].exposed:
            self._cached = (recipe, recipe.network(self._device))
        return self._cached[1]
