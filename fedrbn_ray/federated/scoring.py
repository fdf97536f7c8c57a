"""One user's model under attack: in validation, in the test and in `evaluate` alike."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedrbn_ray.attacks.masking import DRAWS, averaged, has_gradient, is_random, misleads
from fedrbn_ray.attacks.nearest_classes import attack_nearest_classes
from fedrbn_ray.attacks.objectives import input_gradient
from fedrbn_ray.attacks.pgd import PGD
from fedrbn_ray.attacks.registry import make_attack
from fedrbn_ray.attacks.slices import Function
from fedrbn_ray.config.attack import Attack
from fedrbn_ray.datasets.users import Rows
from fedrbn_ray.federated.reports import Example, Outcome
from fedrbn_ray.utils.errors import DivergedError

_EXAMPLE_SIDE, _PROBED = 64, 32
_NO_CLASS = -1  # What a model predicts where poisoning has left it no finite logits.
_Attack = Callable[[Function, Tensor, Tensor], Tensor]


class Scorer:
    """Attacks are made on `source`, and `model` predicts. They differ only under transfer."""

    def __init__(
        self,
        model: Function,
        source: Function,
        batches: Callable[[Rows], Iterator[tuple[Tensor, Tensor]]],
        user: int,
        checked: bool,
        poisoned: bool = False,
    ) -> None:
        self._model, self._source, self._batches = model, source, batches
        self._user, self._checked, self._poisoned = user, checked, poisoned
        self._notes: set[str] = set()
        self._misled = False

    @torch.no_grad()
    def outcome(
        self,
        rows: Rows,
        attack: Attack,
        start: torch.Generator,
        normalized: bool,
        own: _Attack | None = None,
    ) -> Outcome:
        """An image must survive the attack from each of its starts."""
        if self.is_destroyed(rows):  # There is nothing to attack.
            self._notes.add("users whose model was destroyed scored 0")
            wrong = np.zeros(len(rows), bool)
            labels = torch.cat([y for _, y in self._batches(rows)]).cpu().numpy()
            return Outcome(rows, wrong, wrong, labels=labels, notes=frozenset(self._notes))
        probe, source = self._checked and next(self._batches(rows[:_PROBED])), self._source
        random = bool(probe and is_random(source, probe[0][:2]))
        self._misled = bool(probe and not random and misleads(source, *probe))
        if random:
            self._source = averaged(source)
            self._notes.add(
                "the model is random in evaluation mode (is F.dropout missing `training=`?), so "
                f"attacks average over {DRAWS} draws"
            )
        perturb = own or make_attack(attack, start, self._notes, random)
        # With restarts the score is a worst case, which any fooling step settles.
        if isinstance(perturb, PGD) and attack.restarts > 1 and self._source is self._model:
            perturb = perturb.until_fooled
        by_gradient = (
            attack.epsilon > 0 and not own and attack.name not in ("square", "corruptions")
        )
        batches, example = list[tuple[Tensor, ...]](), None
        for x, y in self._batches(rows):
            # AutoAttack averages by itself.
            attacked = perturb(source if attack.kind == "autoattack" else self._source, x, y)
            after, before = self._predict(attacked), self._predict(x)
            batches.append((before == y, self._survived(attacked, y, after, by_gradient), y))
            if example is None and _NO_CLASS not in (before[0], after[0]):
                pictures = (_picture(each[0], normalized) for each in (x, attacked))
                classes = [int(each[0]) for each in (y, before, after)]
                example = Example(next(pictures), next(pictures), classes)
        clean, robust, labels = (
            torch.cat(each).cpu().numpy() for each in zip(*batches, strict=True)
        )
        robust = self._after(perturb, rows, robust, by_gradient, attack.restarts - 1)
        return Outcome(rows, clean, robust, example, labels=labels, notes=frozenset(self._notes))

    @torch.no_grad()
    def with_worst_case(self, outcome: Outcome, attack: Attack) -> Outcome:
        nearest = partial(attack_nearest_classes, attack=attack)
        left = outcome.clean & outcome.attacked
        worst = self._after(nearest, outcome.images, left, attack.epsilon > 0, 1)
        return outcome._replace(worst=worst, notes=frozenset(self._notes))

    def _after(
        self, attack: _Attack, rows: Rows, left: NDArray[np.bool_], by_gradient: bool, tries: int
    ) -> NDArray[np.bool_]:
        """Returns those of the images that are `left` which survive so many tries of this too."""
        survived, left = [], left.copy()
        for x, y in self._batches(np.tile(rows[left], tries)):  # At once, to fill the batches.
            attacked = attack(self._source, x, y)
            survived += self._survived(attacked, y, self._predict(attacked), by_gradient).tolist()
        left[left] = np.reshape(survived, (tries, left.sum())).all(0)
        return left

    def _survived(
        self, attacked: Tensor, y: Tensor, predicted: Tensor, by_gradient: bool
    ) -> Tensor:
        """An attack that ends without a true gradient has shown nothing."""
        right = predicted == y
        if not (by_gradient and self._checked):
            return right
        hidden = ~has_gradient(input_gradient(self._source, attacked, y)) | self._misled
        if (right & hidden).any():
            self._notes.add("images at which the model hid its gradient count as fooled")
        return right & ~hidden

    @torch.no_grad()
    def is_destroyed(self, rows: Rows) -> bool:
        predicted = (self._predict(x) for x, _ in self._batches(rows))
        return self._poisoned and all((each == _NO_CLASS).all() for each in predicted)

    @torch.no_grad()
    def predictions(self, rows: Rows) -> Tensor:
        return torch.cat([self._predict(x) for x, _ in self._batches(rows)])

    def _predict(self, x: Tensor) -> Tensor:
        # argmax would turn NaN into class 0, and so into a plausible score.
        finite = (logits := self._model(x)).isfinite().all(dim=1)
        if not (self._poisoned or finite.all()):
            raise DivergedError(f"user {self._user}'s predictions are not finite")
        return logits.argmax(1).where(finite, _NO_CLASS)


def _picture(x: Tensor, normalized: bool) -> NDArray[np.uint8]:
    """Every n-th pixel of a large image, since a mean would hide the perturbation."""
    step = math.ceil(x.shape[-1] / _EXAMPLE_SIDE)
    pixels = ((x + 1) / 2 if normalized else x)[:, ::step, ::step]
    return (255 * pixels).round().clamp(0, 255).byte().permute(1, 2, 0).cpu().numpy()
