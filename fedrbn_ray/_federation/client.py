"""The users' side of a round. One client plays many users in turn, on one copy of the network."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from fedrbn_ray._data.dataset import Dataset
from fedrbn_ray._data.users import Rows
from fedrbn_ray._errors import DivergedError
from fedrbn_ray._federation.exact_sum import PartialSum
from fedrbn_ray._federation.messages import Broadcast, EvalTask, TrainTask, Update
from fedrbn_ray._federation.recipe import Recipe
from fedrbn_ray._methods.base import Step
from fedrbn_ray._models.network import Network
from fedrbn_ray._random import stream, stream_seed
from fedrbn_ray._records import Score

# Fixed, since the attack's random start is drawn batch by batch.
_EVAL_BATCH = 128


def batch_sizes(images: int, batch_size: int) -> list[int]:
    """The last batch may be short, but a lone image joins the one before: BN needs two."""
    full, rest = divmod(images, batch_size)
    if rest == 1 and full:
        return [batch_size] * (full - 1) + [batch_size + 1]
    return [batch_size] * full + [rest] * (rest > 0)


class Client:
    def __init__(self, dataset: Dataset, device: torch.device | str = "cpu") -> None:
        self._dataset = dataset
        self._device = torch.device(device)
        self._cached: tuple[Recipe, Network] | None = None

    def train(self, broadcast: Broadcast, tasks: Sequence[TrainTask]) -> list[Update]:
        f = self._network(broadcast.recipe)
        shared = f.place(broadcast.shared)
        total = PartialSum(broadcast.shared, self._device)
        local, kept, losses = {}, {}, {}
        for task in tasks:
            user = task.user.id
            f.load(shared | f.place(task.local))
            own = f.place(task.kept)
            losses[user] = self._local_epoch(f, broadcast, task, shared, own)
            local[user] = f.read(task.local)
            kept[user] = {name: tensor.cpu().numpy() for name, tensor in own.items()}
            outputs = [np.array([*losses[user].values()]), *local[user].values()]
            if not all(np.isfinite(array).all() for array in outputs):
                raise DivergedError(f"user {user}'s loss or BN state is not finite")
            total.add(f.tensors(), task.weight)
        return [Update(total.arrays(), local, kept, losses)]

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
        model = f.fixed(task.bn)  # The attack's target is the very model that predicts.
        recipe, rows = broadcast.recipe, getattr(task.user, task.split)
        attack = recipe.attack(self._device, task.split, task.user.id, broadcast.round)
        batches = []
        for images, y in self._batches(f, rows, _EVAL_BATCH):
            x = recipe.inputs(images, f.dtype)
            batches.append((model(attack(model, x, y)), model(x), y))
        attacked, clean, labels = map(torch.cat, zip(*batches, strict=True))
        return attacked, clean, labels

    def _local_epoch(
        self,
        f: Network,
        broadcast: Broadcast,
        task: TrainTask,
        received: dict[str, Tensor],
        kept: dict[str, Tensor],
    ) -> dict[str, float]:
        recipe, user = broadcast.recipe, task.user
        settings, method = recipe.settings, recipe.method
        backward = method.at_backward if user.at else method.st_backward
        attack = recipe.attack(self._device, "train", user.id, broadcast.round)
        # For the network's own draws, such as dropout.
        torch.manual_seed(stream_seed(settings.seed, "network", user.id, broadcast.round))
        rows = user.train
        if recipe.shuffle:
            rows = stream(settings.seed, "order", user.id, broadcast.round).permutation(rows)

        losses = defaultdict(list)
        augment = recipe.augmentation(user.id, broadcast.round)
        for images, y in self._batches(f, rows, settings.batch_size):
            x = recipe.inputs(augment(images), f.dtype)
            f.module.zero_grad()
            for name, loss in backward(
                Step(f, x, y, attack, task.calibrate, received, kept)
            ).items():
                losses[name].append(loss.detach() * len(y))
            with torch.no_grad():
                for parameter in f.parameters:
                    if parameter.grad is not None:
                        parameter.sub_(parameter.grad, alpha=settings.lr)
        return {
            name: math.fsum(torch.stack(terms).tolist()) / len(rows)
            for name, terms in losses.items()
        }

    def _batches(self, f: Network, rows: Rows, batch_size: int) -> Iterator[tuple[Tensor, Tensor]]:
        for batch in np.split(rows, np.cumsum(batch_sizes(len(rows), batch_size))[:-1]):
            images = torch.from_numpy(self._dataset.images[batch]).to(self._device)
            labels = torch.from_numpy(self._dataset.labels[batch]).to(self._device)
            yield images.contiguous(memory_format=f.layout), labels

    def _network(self, recipe: Recipe) -> Network:
        if self._cached is None or self._cached[0].id != recipe.id:
            self._cached = (recipe, recipe.network(self._device))
        return self._cached[1]
