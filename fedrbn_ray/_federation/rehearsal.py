"""Trying a method on a made-up batch before Ray starts. That finds the mistakes in the user's own
code at once, and counts what it costs."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fedrbn_ray._data.users import User
from fedrbn_ray._errors import InputError
from fedrbn_ray._fast.layers import Layer
from fedrbn_ray._federation.cost import RoundCost, round_cost
from fedrbn_ray._federation.model_facts import ModelFacts, made_up_images, model_facts
from fedrbn_ray._federation.recipe import Recipe
from fedrbn_ray._federation.server import local_names, normalised_weights, user_info
from fedrbn_ray._methods.base import Method, Passes, Step, backward
from fedrbn_ray._methods.spelling import check_spelling
from fedrbn_ray._models.dual_bn import Statistics
from fedrbn_ray._models.network import Mode, Network
from fedrbn_ray._plugins import blaming
from fedrbn_ray._settings.catalogue import PAPER_METHODS
from fedrbn_ray._settings.schema import Settings

_IMAGES = 4


class _Counting(Network):
    """Counts the images of every pass through it, and refuses a pass that goes around it."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.images: Counter[str] = Counter()
        self._inside = False

    def guard(self, image: torch.Size) -> None:
        def check(layer: nn.Module, inputs: tuple[Any, ...]) -> None:
            if not self._inside and any(getattr(x, "shape", ())[1:] == image for x in inputs):
                raise ValueError(
                    "images went straight into step.f.module, which skips the normalisation and "
                    "the choice of BN; call step.f, or step.f.snapshot() for a teacher"
                )

        for layer in self._module.modules():
            layer.register_forward_pre_hook(check)

    def __call__(self, x: Tensor, bn: Statistics = "clean", mode: Mode = "train") -> Tensor:
        return self._counted("backward", partial(super().__call__, bn=bn, mode=mode), x)

    def fixed(self, bn: Statistics) -> Layer:
        return partial(self._counted, "attack", super().fixed(bn))

    def snapshot(self, bn: Statistics = "clean") -> Layer:
        return partial(self._counted, "attack", super().snapshot(bn))

    def _counted(self, kind: str, f: Layer, x: Tensor) -> Tensor:
        self.images["forward"] += len(x)
        self._inside = True
        logits = f(x)
        self._inside = False
        if logits.requires_grad:
            logits.register_hook(lambda _: self.images.update({kind: len(x)}))
        return logits


def counted_passes(recipe: Recipe, users: Sequence[User], num_classes: int) -> list[Passes]:
    """An ST user's and an AT user's, in the last round. A role that nobody has costs nothing."""
    by_role = {user.at: user for user in users}
    with blaming(f"the method {recipe.settings.method} failed on a trial batch"):
        check_spelling(type(recipe.method))
        normalised_weights(recipe.method, [user_info(user, {}) for user in users])
        return [
            _rehearse(recipe, by_role[at], num_classes, True in by_role)
            if at in by_role
            else Passes(0, 0)
            for at in (False, True)
        ]


def _rehearse(recipe: Recipe, user: User, num_classes: int, calibrate: bool) -> Passes:
    f, method, last = recipe.network(kind=_Counting), recipe.method, recipe.settings.rounds
    assert isinstance(f, _Counting)
    tensors, local = f.tensors(), local_names(method, f)
    overridden = type(method).stays_local is not Method.stays_local
    # With settings of its own, a sweep may well turn the hook off.
    if overridden and not recipe.settings.own and not any(map(method.stays_local, tensors)):
        raise ValueError(f"stays_local keeps none of {', '.join(list(tensors)[:12])}, and so on")
    start = {name: tensor.clone() for name, tensor in tensors.items()}
    step = Step(
        f,
        made_up_images(recipe, f, _IMAGES),
        torch.arange(_IMAGES) % num_classes,
        last,
        user_info(user, {}),
        torch.full([num_classes], math.ceil(len(user.train) / num_classes)),
        calibrate,
        received={name: tensor for name, tensor in start.items() if name not in local},
        kept={},
        _pgd=recipe.attack(f.device, "train", user.id, last),
    )
    f.form_gradients()
    f.guard(step.x.shape[1:])
    backward(_watched(method), step)
    if not _gradient(f):
        raise ValueError(
            f"{'at' if user.at else 'st'}_loss leaves no gradient; is a `return` missing?"
        )
    adv = [name for name in tensors if name.endswith(".adv_var")]
    if user.at and adv and all(tensors[name].equal(start[name]) for name in adv):
        raise ValueError(
            "at_loss never updates BN_a, which the model is tested with; pass the attacked "
            'images as step.f(images, "adv")'
        )
    for name, value in step.kept.items():
        if not (isinstance(name, str) and isinstance(value, Tensor)):
            raise ValueError(f"step.kept holds tensors by name, and {name!r} is not one")

    forward, back, attack = (f.images[kind] / _IMAGES for kind in ("forward", "backward", "attack"))
    needed = forward + 2 * back + attack
    # The paper charges weight gradients to an attack, and then nothing for the clean loss.
    return Passes(needed, paper=needed + attack - 3 * (attack > 0 and back > 1))


def _gradient(f: Network) -> list[float]:
    return [float(p.grad.nan_to_num().norm()) for p in f.parameters.values() if p.grad is not None]


def _watched(method: Method) -> Method:
    """An ordinary loop would clear the gradient after its attack, and ours does not."""
    attack = method.attack

    def watched(step: Step, *more: Any, **options: Any) -> Tensor:
        before, attacked = _gradient(step.f), attack(step, *more, **options)
        if _gradient(step.f) != before:
            raise ValueError(
                "attack adds to the weights' gradient; attack step.f.fixed(bn) instead"
            )
        return attacked

    vars(method)["attack"] = watched
    return method


class Costs:
    """Rehearses each model, and each variant of a method, once."""

    def __init__(self, num_classes: int) -> None:
        self._num_classes = num_classes
        self._models: dict[str, ModelFacts] = {}
        self._passes: dict[Hashable, list[Passes]] = {}

    def __call__(
        self, method: Method, settings: Settings, users: Sequence[User]
    ) -> tuple[RoundCost, int]:
        """The cost of a round, and the size of the weights."""
        recipe, roles = Recipe.of(settings, self._num_classes), {user.at for user in users}
        if settings.model not in self._models:
            self._models[settings.model] = model_facts(recipe, self._num_classes)
        facts = self._models[settings.model]
        if (method.local_bn or method.dual_bn) and not facts.has_bn:
            raise InputError(
                f"{settings.method} works through BatchNorm, and the model {settings.model} has "
                "none; choose a method that needs none, such as fatavg, fatprox or trades"
            )
        if settings.method in PAPER_METHODS:
            passes = [method._passes(at, calibrate=True in roles) for at in (False, True)]
        else:
            key = frozenset(roles), repr(settings.model_copy(update={"seed": 0}))
            if key not in self._passes:
                self._passes[key] = counted_passes(recipe, users, self._num_classes)
            passes = self._passes[key]
        return round_cost(settings, users, passes, facts.forward_macs), facts.weight_bytes
