"""Trying a model and a method on made-up images before Ray starts. That finds the mistakes in the
user's own code at once, and counts what it costs."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedrbn_ray._data.users import User
from fedrbn_ray._errors import InputError
from fedrbn_ray._fast.layers import Layer
from fedrbn_ray._federation.cost import RoundCost, forward_macs, round_cost
from fedrbn_ray._federation.recipe import Recipe
from fedrbn_ray._federation.server import normalised_weights, user_info
from fedrbn_ray._methods.base import Method, Passes, Step, backward
from fedrbn_ray._models.dual_bn import Statistics
from fedrbn_ray._models.network import Mode, Network
from fedrbn_ray._plugins import blaming
from fedrbn_ray._settings.catalogue import PAPER_METHODS
from fedrbn_ray._settings.schema import Settings

_IMAGES = 4


class ModelFacts(NamedTuple):
    forward_macs: int
    weight_bytes: int
    has_bn: bool


def _images(recipe: Recipe, f: Network, count: int) -> Tensor:
    side = recipe.settings.image_size
    return recipe.inputs(torch.rand(count, 3, side, side), f)


def model_facts(recipe: Recipe, num_classes: int) -> ModelFacts:
    model, side = recipe.settings.model, recipe.settings.image_size
    with blaming(f"cannot build the model {model}"):
        f = recipe.network()
    with blaming(f"the model {model} cannot run on images of 3×{side}×{side}"):
        for mode in ("train", "eval"):
            logits = f(_images(recipe, f, 2), "clean", mode).detach()
            if logits.shape != (2, num_classes):
                raise InputError(
                    f"the model {model} must return logits of shape (images, {num_classes}), but "
                    f"for 2 images returns {tuple(logits.shape)}"
                )
            if logits.min() >= 0 and (logits.sum(1) - 1).abs().max() < 1e-5:
                raise InputError(
                    f"the model {model} returns probabilities, which would weaken the loss and "
                    "the attack; leave its softmax out"
                )
        weight_bytes = sum(tensor.nbytes for tensor in f.tensors().values())
        return ModelFacts(forward_macs(f, side), weight_bytes, bool(f.bn_layers))


class _Counting(Network):
    """Counts the images of every pass through it."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.images: Counter[str] = Counter()

    def __call__(self, x: Tensor, bn: Statistics = "clean", mode: Mode = "train") -> Tensor:
        return self._counted("backward", partial(super().__call__, bn=bn, mode=mode), x)

    def fixed(self, bn: Statistics) -> Layer:
        return partial(self._counted, "attack", super().fixed(bn))

    def _counted(self, kind: str, f: Layer, x: Tensor) -> Tensor:
        self.images["forward"] += len(x)
        logits = f(x)
        if logits.requires_grad:
            logits.register_hook(lambda _: self.images.update({kind: len(x)}))
        return logits


def counted_passes(recipe: Recipe, users: Sequence[User], num_classes: int) -> list[Passes]:
    """An ST user's and an AT user's, in the last round. A role that nobody has costs nothing."""
    settings, by_role = recipe.settings, {user.at: user for user in users}
    f = recipe.network(kind=_Counting)
    assert isinstance(f, _Counting)
    received = {name: tensor.clone() for name, tensor in f.tensors().items()}
    passes = [Passes(0, 0), Passes(0, 0)]
    with blaming(f"the method {settings.method} failed on a trial batch"):
        normalised_weights(recipe.method, [user_info(user, {}) for user in users])
        for at, user in by_role.items():
            f.load(received)
            f.form_gradients()
            f.images.clear()
            step = Step(
                f,
                _images(recipe, f, _IMAGES),
                torch.arange(_IMAGES) % num_classes,
                settings.rounds,
                user_info(user, {}),
                torch.full([num_classes], math.ceil(len(user.train) / num_classes)),
                calibrate=True in by_role,
                received=received,
                kept={},
                _pgd=recipe.attack(f.device, "train", user.id, settings.rounds),
            )
            backward(recipe.method, step)
            _check(
                step,
                settings.method,
                trained=any(p.grad is not None for p in f.parameters.values()),
            )
            forward, back, attack = (
                f.images[k] / _IMAGES for k in ("forward", "backward", "attack")
            )
            needed = forward + 2 * back + attack
            # The paper charges weight gradients to an attack, and then nothing for the clean loss.
            paper = needed + attack - 3 * (attack > 0 and back > 1)
            passes[at] = Passes(needed, paper)
    return passes


def _check(step: Step, method: str, trained: bool) -> None:
    hook = "at_loss" if step.user.at else "st_loss"
    if not trained:
        raise InputError(f"{method}: {hook} leaves no gradient; is a `return` missing?")
    for name, value in step.kept.items():
        if not (isinstance(name, str) and isinstance(value, Tensor)):
            raise InputError(f"{method}: step.kept holds tensors by name, and {name!r} is not one")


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
