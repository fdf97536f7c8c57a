"""Where a poisoning attack acts: on its users' batches, and on what they send to the server."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from fedrbn_ray.federated.batches import in_unit_range
from fedrbn_ray.federated.messages import (
    Broadcast,
    Executor,
    TrainTask,
    Update,
    UserUpdate,
    by_user,
)
from fedrbn_ray.federated.reports import POISONED
from fedrbn_ray.federated.spec import TrialSpec
from fedrbn_ray.federated.tasks import DataTask
from fedrbn_ray.federated.user_module import plain_module
from fedrbn_ray.models.arrays import Arrays, to_arrays
from fedrbn_ray.models.dual_bn import STATISTICS
from fedrbn_ray.poisoning.base import Coalition, Poisoning, fits
from fedrbn_ray.utils.errors import InputError
from fedrbn_ray.utils.plugins import is_reference
from fedrbn_ray.utils.process_state import generators_restored, seed_globals

# A liar's local tensors are what the server was told. The true ones are kept under these names.
_TRUE = "poisoning/true/"


class PoisonedRound:
    """Stands between the server and its clients, so neither it nor a method knows who lies."""

    def __init__(self, clients: Executor, parameters: Sequence[str], log: dict[str, float]) -> None:
        self._clients, self._parameters, self._log = clients, parameters, log
        self.map = clients.map

    def train(self, broadcast: Broadcast, tasks: Sequence[TrainTask]) -> list[Update]:
        updates = self._clients.train(broadcast, [_with_true_statistics(task) for task in tasks])
        forged = self._forged(broadcast, tasks, by_user(updates))
        self._log[POISONED] = len(forged)
        return [
            replace(update, users={k: forged.get(k, each) for k, each in update.users.items()})
            for update in updates
        ]

    def _forged(
        self, sent: Broadcast, tasks: Sequence[TrainTask], results: dict[int, UserUpdate]
    ) -> dict[int, UserUpdate]:
        if not (malicious := [task for task in tasks if task.user.malicious]):
            return {}

        def fetch(user: int) -> tuple[Tensor, Tensor]:
            (task,) = (task for task in tasks if task.user.id == user)
            with generators_restored():  # A client in this process may build its network.
                return dict(self.map(sent, [DataTask(user, task.user.train, task.local)]))[user]

        seed_globals(sent.spec.settings.seed, "poisoning", sent.round)
        attack, before = sent.spec.poisoning, {name: sent.shared[name] for name in self._parameters}
        coalition = Coalition(
            sent.round,
            [task.info for task in malicious],
            [task.info for task in tasks if not task.user.malicious],
            sum(task.weight for task in malicious),
            partial(_model, sent.spec),
            fetch,
            before,
            {k: each.model | each.local for k, each in results.items()},
        )
        forged = {}
        for user, shared in zip(coalition.users, _parameters(attack, coalition), strict=True):
            true = results[user.id]
            lies = _checked(attack.statistics(coalition, user), coalition._models[user.id])
            shared |= {name: lies[name] for name in lies if name in true.model}
            # An ST user's local statistics reach nobody.
            local = {name: lies[name] for name in lies if name in true.local and user.at}
            if not (shared or local or attack._overrides("batch")):
                continue
            forged[user.id] = true._replace(
                model=true.model | shared,
                summed=true.summed and not shared,
                local=true.local | local,
                kept=true.kept | {_TRUE + name: true.local[name] for name in local},
            )
        return forged


def _model(spec: TrialSpec, arrays: Arrays) -> nn.Module:
    with generators_restored():  # Building it seeds them.
        return plain_module(spec, arrays, "adv" if spec.method.dual_bn else "clean")


def _with_true_statistics(task: TrainTask) -> TrainTask:
    true = {n.removeprefix(_TRUE): a for n, a in task.kept.items() if n.startswith(_TRUE)}
    return replace(task, local=task.local | true, kept=kept_by_method(task.kept))


def kept_by_method(kept: Arrays) -> Arrays:
    return {name: array for name, array in kept.items() if not name.startswith(_TRUE)}


def _parameters(attack: Poisoning, coalition: Coalition) -> list[Arrays]:
    """Returns the shared parameters that each malicious user sends in place of their own."""
    before, users = coalition._parameters, len(coalition.users)
    if not (before and attack._overrides("updates")):
        return [{} for _ in range(users)]
    sizes, rows = [array.size for array in before.values()], attack.updates(coalition)
    shapes = [(users, sum(sizes)), (sum(sizes),)]
    if not torch.is_tensor(rows) or rows.shape not in shapes:
        got = tuple(rows.shape) if torch.is_tensor(rows) else type(rows).__name__
        raise InputError(
            f"a poisoning's updates must return a tensor of shape ({users}, {sum(sizes)}) or "
            f"({sum(sizes)},), not {got}"
        )
    # A slip, such as the deviation of one update, would pass for an attack that destroys the mean.
    known = (array for model in coalition._models.values() for array in model.values())
    own = is_reference(attack.settings.poisoning)
    if own and rows.isnan().any() and not any(np.isnan(array).any() for array in known):
        honest = f"{len(coalition.honest_users)} honest user(s)"
        raise InputError(f"a poisoning's updates gave NaN, with {honest}; send inf if you mean it")
    return [
        {
            name: np.asarray(array + part.numpy(force=True).reshape(array.shape), array.dtype)
            for (name, array), part in zip(before.items(), row.split(sizes), strict=True)
        }
        for row in rows.expand(shapes[0])
    ]


def _checked(reported: object, true: Arrays) -> Arrays:
    lies = to_arrays(reported, "the result of a poisoning's statistics")
    for name, array in lies.items():
        if not name.endswith(STATISTICS) or array.shape != getattr(true.get(name), "shape", None):
            raise InputError(f"a poisoning's statistics returned {name}, which fits none of them")
        # A negative variance is as useless as NaN, and is no fault of the server's hooks.
        usable = array >= 0 if name.endswith("_var") else True
        lies[name] = np.where(usable, array, np.nan).astype(true[name].dtype)
    return lies


def poisoned_batch(attack: Poisoning, pixels: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    if not attack._overrides("batch"):
        return pixels, labels
    batch = attack.batch(in_unit_range(pixels), labels.clone())
    images, classes = batch if isinstance(batch, tuple) and len(batch) == 2 else (None, None)
    if not (fits(images, pixels, 1) and fits(classes, labels, attack.num_classes - 1)):
        raise InputError(
            "a poisoning's batch must return images and labels in the shapes that it got, with "
            f"pixels from 0 to 1 and labels from 0 to {attack.num_classes - 1}"
        )
    return batch
