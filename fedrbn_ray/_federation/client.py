"""The users' side of a round. One client plays many users in turn, on one copy of the network."""

import math
import time
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fedrbn_ray._data.dataset import Dataset
from fedrbn_ray._errors import DivergedError
from fedrbn_ray._federation.batches import Batches
from fedrbn_ray._federation.epoch import local_epoch
from fedrbn_ray._federation.exact_sum import PartialSum
from fedrbn_ray._federation.messages import Broadcast, EvalTask, TrainTask, Update
from fedrbn_ray._federation.recipe import Recipe
from fedrbn_ray._models.network import Arrays, Network
from fedrbn_ray._random import stream_seed
from fedrbn_ray._records import Score

# Fixed, since the attack's random start is drawn batch by batch.
_EVAL_BATCH = 128


class Shift:
    """One client's part of a round. Users may be added to it until its update is taken."""

    def __init__(self, f: Network, batches: Batches, broadcast: Broadcast) -> None:
        self._f, self._batches, self._broadcast = f, batches, broadcast
        self._shared = f.place(broadcast.shared)
        self._total = PartialSum(broadcast.shared, f.device)
        self._local: dict[int, Arrays] = {}
        self._kept: dict[int, Arrays] = {}
        self._losses: dict[int, dict[str, float]] = {}
        self._seconds = 0.0

    def train(self, tasks: Sequence[TrainTask]) -> None:
        f = self._f
        f.use_precision(self._broadcast.recipe.settings.precision)
        for task in tasks:
            user, images, kept = task.user.id, len(task.user.train), f.place(task.kept)
            f.load(self._shared | f.place(task.local))
            start = time.perf_counter()
            sums = local_epoch(f, self._batches, self._broadcast, task, self._shared, kept)
            losses = {name: math.fsum(each.tolist()) / images for name, each in sums.items()}
            self._seconds += time.perf_counter() - start

            local = f.read(task.local)
            outputs = [np.array([*losses.values()]), *local.values()]
            if not all(np.isfinite(array).all() for array in outputs):
                raise DivergedError(f"user {user}'s loss or BN state is not finite")
            self._total.add(f.tensors(), task.weight)
            self._local[user], self._losses[user] = local, losses
            self._kept[user] = {name: tensor.cpu().numpy() for name, tensor in kept.items()}

    def update(self) -> Update:
        return Update(self._total.arrays(), self._local, self._kept, self._losses, self._seconds)


class Client:
    def __init__(self, dataset: Dataset, device: torch.device | str = "cpu") -> None:
        self._dataset = dataset
        self._device = torch.device(device)
        self._batches = Batches(dataset, self._device)
        self._cached: tuple[Recipe, Network] | None = None

    def begin(self, broadcast: Broadcast) -> Shift:
        return Shift(self._network(broadcast.recipe), self._batches, broadcast)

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
            # argmax would turn NaN into class 0, and so into a plausible score.
            if not (attacked.isfinite().all() and clean.isfinite().all()):
                raise DivergedError(f"user {task.user.id}'s predictions are not finite")
            ra, sa = (100 * int((z.argmax(1) == y).sum()) / len(y) for z in (attacked, clean))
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
        torch.manual_seed(stream_seed(recipe.settings.seed, "network", *key))
        batches = []
        for images, y in self._batches(rows, _EVAL_BATCH):
            x = recipe.inputs(images, f)
            batches.append((model(attack(model, x, y)), model(x), y))
        attacked, clean, labels = map(torch.cat, zip(*batches, strict=True))
        return attacked, clean, labels

    def _network(self, recipe: Recipe) -> Network:
        if self._cached is None or self._cached[0].id != recipe.id:
            self._cached = (recipe, recipe.network(self._device))
        return self._cached[1]
