"""Trying a method on made-up images before a run, to estimate its cost and find misused hooks.

Made-up images prove nothing about an error that the user's code raises itself. So only our own
checks refuse a method here, and any other error is left to the run, which has the real traceback.
"""

from collections import Counter
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from io import StringIO
from statistics import fmean
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker

from fedrbn_ray.datasets.dataset import Dataset
from fedrbn_ray.datasets.users import User
from fedrbn_ray.federated.batches import Batches
from fedrbn_ray.federated.cost import ROLES
from fedrbn_ray.federated.local_epochs import local_epochs
from fedrbn_ray.federated.messages import Broadcast, TrainTask
from fedrbn_ray.federated.server import Server
from fedrbn_ray.federated.spec import TrialSpec
from fedrbn_ray.federated.training import initial_state
from fedrbn_ray.methods.base import Method, Passes
from fedrbn_ray.methods.registry import check_spelling, overrides
from fedrbn_ray.methods.views import Step
from fedrbn_ray.models.arrays import Tensors, to_arrays
from fedrbn_ray.models.kernels.layers import Layer
from fedrbn_ray.models.network import Network
from fedrbn_ray.utils.errors import InputError
from fedrbn_ray.utils.plugins import is_reference
from fedrbn_ray.utils.text import listed
from fedrbn_ray.utils.tracebacks import place

_IMAGES = 4


class _Guarded(Network):
    """Refuses a pass that goes around it."""

    _inside = False

    def guard(self, image: tuple[int, ...]) -> None:
        def check(layer: nn.Module, inputs: tuple[Any, ...]) -> None:
            # Activation checkpointing runs layers again in the backward pass.
            outside = not (self._inside or ModuleTracker().is_bw)
            if outside and any(getattr(x, "shape", ())[1:] == image for x in inputs):
                raise InputError(
                    "images went straight into step.f.module, which skips the normalisation and "
                    "the choice of BN; call step.f, or step.f.snapshot() for a teacher"
                )

        for layer in self._module.modules():
            if not isinstance(layer, torch.jit.ScriptModule):  # It takes no hooks.
                layer.register_forward_pre_hook(check)

    def _counted(self, backward: str, f: Layer, x: Tensor) -> Tensor:
        with patch.object(self, "_inside", True):
            return super()._counted(backward, f, x)


class _WatchedSpec(TrialSpec):
    @property
    def method(self) -> Method:
        """An ordinary loop would clear the gradient after its attack, and ours does not."""
        method = super().method
        attack = method.attack

        def watched(step: Step, *more: Any, **options: Any) -> Tensor:
            before, attacked = _gradient(step.f), attack(step, *more, **options)
            if _gradient(step.f) != before:
                raise InputError(
                    "attack adds to the weights' gradient; attack step.f.fixed(bn) instead"
                )
            return attacked

        vars(method)["attack"] = watched
        return method


def _gradient(f: Network) -> list[float]:
    return [float(p.grad.nan_to_num().norm()) for p in f.parameters.values() if p.grad is not None]


class DrySteps:
    """An ST user and an AT user, each in the first round and then in the last."""

    def __init__(self, spec: TrialSpec, users: Sequence[User]) -> None:
        self._batch, self._epochs = spec.settings.batch_size, spec.settings.local_epochs
        settings = spec.settings.model_copy(update={"batch_size": _IMAGES})
        self._users, num_classes = users, spec.num_classes
        self._spec = _WatchedSpec(settings, spec.architecture, num_classes, spec.quirks)
        images = np.random.default_rng(0).random((_IMAGES, 3, *[settings.image_size] * 2))
        self._dataset = Dataset(images, np.arange(_IMAGES) % num_classes, (), num_classes)
        # FATAvg's stand in for those that cannot be tried. A role that nobody has costs nothing.
        self.passes = [Passes(0, 0), Passes(0, 0)]
        for at in {user.at for user in users}:
            self.passes[at] = Method._passes(spec.method, at, True)
        self.error: Exception | None = None
        # Neither prints nor breakpoints, which would pass for the run's own.
        with redirect_stdout(StringIO()), patch("pdb.set_trace"), patch("sys.breakpointhook"):
            try:
                self._try()
            except InputError as error:
                raise InputError(f"the method {settings.method}: {error}{place(error)}") from error
            except Exception as error:
                self.error = error

    def _try(self) -> None:
        spec, method = self._spec, self._spec.method
        state, names = initial_state(spec, self._users)
        tensors = state.shared | state.local[0]
        if is_reference(spec.settings.method):
            check_spelling(spec.settings.method)
        # With settings of its own, a sweep may well turn the hook off.
        must_keep = overrides(method, "stays_local") and not spec.settings.own
        if must_keep and not any(map(method.stays_local, tensors)):
            raise InputError(f"stays_local keeps none of {listed(list(tensors))}")
        server = Server(spec, self._users, names, state)
        users = server.select_users(state)
        weights, broadcast = server.aggregation_weights(users), server.broadcast(state)
        by_role = {user.at: user for user in [*server.view(state).users, *users]}
        for task in server.tasks(state, list(by_role.values()), weights[:1] * len(by_role)):
            self._try_user(broadcast, task)

    def _try_user(self, broadcast: Broadcast, task: TrainTask) -> None:
        spec, role = self._spec, ROLES[task.user.at]
        f = spec.network(kind=_Guarded)
        assert isinstance(f, _Guarded)
        f.guard(self._dataset.images.shape[1:])
        shared = broadcast.shared | broadcast.frozen
        start, passes = f.place(shared | task.local), Counter[str]()
        adv, costs, adv_moved = [name for name in start if name.endswith(".adv_var")], [], False
        for batches, epochs in [(1, 1), (2, 1), (1, 2)]:
            settings = spec.settings.model_copy(update={"local_epochs": epochs})
            user = replace(task.user, train=np.arange(batches * _IMAGES) % _IMAGES)
            info = replace(task.info, images=len(user.train))
            first, kept = replace(task, user=user, info=info), Tensors()
            last = replace(first, calibrate=any(user.at for user in self._users))
            for round_, each in [(1, first), (settings.rounds, last)]:
                f.load(start)
                sent = replace(broadcast, spec=replace(spec, settings=settings), round=round_)
                batcher = Batches(self._dataset, f.device)
                work = local_epochs(f, batcher, sent, each, f.place(shared), kept).work
                to_arrays(kept, "step.kept")
                passes += Counter(attack_free=int(not f.passes["attack"]))
                adv_moved |= any(not f.tensors()[name].equal(start[name]) for name in adv)
            costs.append([work[f"{role}.{kind}"] for kind in ("needed", "paper", "other")])
        # A round's work is some that is done once, some for each batch, and some for each step.
        one, two_batches, two_epochs = np.array(costs) / _IMAGES
        sizes = [len(user.train) for user in self._users if user.at == task.user.at]
        steps, once = two_epochs - one, (2 * one - two_batches) * min(1, self._batch / fmean(sizes))
        needed, paper, other = steps + (two_batches - two_epochs + once) / self._epochs
        self.passes[task.user.at] = Passes(float(needed), float(paper), round(other))
        if task.user.at and adv and not passes["attack_free"] and not adv_moved:
            raise InputError(
                "at_loss never updates BN_a, which the model is tested with; pass the attacked "
                'images as step.f(images, "adv")'
            )
