"""What a user is asked to do with a trained model. An executor runs any of these, anywhere."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from torch import Tensor, nn

from fedrbn_ray.attacks.own import own_attack
from fedrbn_ray.attacks.slices import Function
from fedrbn_ray.config.attack import Attack, scoring_attack
from fedrbn_ray.config.schema import metrics
from fedrbn_ray.datasets.users import Rows
from fedrbn_ray.federated.batches import Batches, as_tensors, in_unit_range
from fedrbn_ray.federated.initial_weights import CLEAN
from fedrbn_ray.federated.messages import Broadcast, Task
from fedrbn_ray.federated.reports import AttackResult, Outcome, percent
from fedrbn_ray.federated.scoring import Scorer
from fedrbn_ray.federated.user_module import plain_module
from fedrbn_ray.models.arrays import Arrays
from fedrbn_ray.models.dual_bn import Statistics
from fedrbn_ray.models.interface import dtype_of
from fedrbn_ray.models.network import Network
from fedrbn_ray.models.quirks import EVAL_BATCH
from fedrbn_ray.models.transfers import read_only
from fedrbn_ray.poisoning.base import fits
from fedrbn_ray.utils import plugins
from fedrbn_ray.utils.errors import InputError
from fedrbn_ray.utils.process_state import seed_globals
from fedrbn_ray.utils.randomness import stream


@dataclass(frozen=True)
class EvalTask(Task[Outcome]):
    """Scores a user's model, in validation or the test."""

    bn: Statistics
    split: Literal["val", "test"]
    example: bool = False  # Send the first image back.

    def run(self, f: Network, sent: Broadcast, batches: Batches) -> Outcome:
        spec, attack = sent.spec, scoring_attack(sent.spec.settings.model_dump())
        scorer = _scorer(self, f, sent, batches, self.split)
        start = spec.generator(f.device, self.split, self.user, sent.round)
        outcome = scorer.outcome(self.rows, attack, start, spec.normalizes_first)
        if self.split == "test":
            outcome = scorer.with_worst_case(outcome, attack)
        has_trigger = spec.poisoning._overrides("trigger")
        if scorer.is_destroyed(self.rows):  # An ASR of 0 would pass for the best defence.
            own = dict.fromkeys([*["asr"] * has_trigger, *metrics(spec.settings.metric)], math.nan)
        else:
            own = {"asr": self._asr(f, sent, batches)} if has_trigger else {}
            own |= self._metrics(f, sent, batches)
        lacking = (name for name, value in own.items() if math.isnan(value))
        notes = {f"the mean of {name} leaves out users without a value" for name in lacking}
        outcome = outcome._replace(metrics=own, notes=outcome.notes | notes | _unrepeatable(f))
        return outcome if self.example else outcome._replace(example=None)

    def _asr(self, f: Network, sent: Broadcast, batches: Batches) -> float:
        """Returns a backdoor's success rate, on the images outside its target class."""
        attack, target = sent.spec.poisoning, sent.spec.settings.backdoor_target
        if not len(rows := self.rows[batches.dataset.labels[self.rows] != target]):
            return math.nan

        def triggered(images: Tensor) -> Tensor:
            if not fits(stamped := attack.trigger(images), images, 1):
                raise InputError("a trigger must return images of the same shape, in [0, 1]")
            return stamped

        scorer = _scorer(self, f, sent, batches, self.split, trigger=triggered)
        return percent((scorer.predictions(rows) == target).cpu().numpy())

    def _metrics(self, f: Network, sent: Broadcast, batches: Batches) -> dict[str, float]:
        """Each gets a model and images of its own, which it may change."""
        values = {}
        for name, reference in metrics(sent.spec.settings.metric).items():
            model = _module(self, sent, self.split).to(f.device)
            images, labels = as_tensors(batches.dataset, self.rows)
            value = plugins.load(reference)(
                model, images.to(f.device, dtype_of(model)), labels.to(f.device)
            )
            try:
                values[name] = float(value.detach() if isinstance(value, Tensor) else value)
            except (TypeError, ValueError, RuntimeError):
                raise InputError(f"the metric {name} must return one number") from None
        return {name: value if math.isfinite(value) else math.nan for name, value in values.items()}


@dataclass(frozen=True)
class JoinTask(Task[Arrays]):
    """Estimates an unseen user's BN_c, from their images and no label."""

    def run(self, f: Network, sent: Broadcast, batches: Batches) -> Arrays:
        settings = sent.spec.settings
        seed_globals(settings.seed, "network", "join", self.user)
        rows = stream(settings.seed, "join", self.user).permutation(self.rows)
        f.estimate_bn(sent.spec.inputs(x, f) for x, _ in batches(rows, settings.batch_size))
        return f.read(name for name in self.local if name.endswith(CLEAN))


@dataclass(frozen=True)
class DataTask(Task[tuple[Tensor, Tensor]]):
    """Fetches images and labels, for an attack that runs beside the server."""

    def run(self, f: Network, sent: Broadcast, batches: Batches) -> tuple[Tensor, Tensor]:
        images, labels = as_tensors(batches.dataset, self.rows)
        return images.to(f.dtype), labels


@dataclass(frozen=True)
class AttackTask(Task[AttackResult]):
    """Attacks a stored model. With the run's own attack, it repeats the run's test."""

    bn: Statistics
    job: str
    attack: Attack
    source: tuple[Arrays, Statistics] | None = None  # A transfer attack's `local` and `bn`.
    own: str | None = None  # The `file.py:name` of an attack of the user's own.

    def run(self, f: Network, sent: Broadcast, batches: Batches) -> AttackResult:
        source = self.source and _source(f, sent.source or sent, *self.source)
        scorer, own = _scorer(self, f, sent, batches, "test", source), None
        start = sent.spec.generator(f.device, "test", self.user, sent.round)
        if self.own:
            model = _module(self, sent, "test").to(f.device)
            own = partial(own_attack, plugins.load(self.own), model, self.attack)
        found = scorer.outcome(self.rows, self.attack, start, sent.spec.normalizes_first, own)
        flags = found.clean.tolist(), found.attacked.tolist()
        return AttackResult(self.job, self.user, *flags, {*found.notes, *_unrepeatable(f)})


def _scorer(
    task: EvalTask | AttackTask,
    f: Network,
    sent: Broadcast,
    batches: Batches,
    split: str,
    source: Function | None = None,
    trigger: Function | None = None,
) -> Scorer:
    def inputs(rows: Rows) -> Iterator[tuple[Tensor, Tensor]]:
        for x, y in batches(rows, EVAL_BATCH):
            yield sent.spec.inputs(trigger(in_unit_range(x)) if trigger else x, f), y

    # A model may draw noise in evaluation too.
    seed_globals(sent.spec.settings.seed, "network", split, task.user, sent.round)
    model = sent.spec.scored(f, task.bn)
    # Our own networks hide no gradient, so their many validations are spared the checks.
    checked = split == "test" or plugins.is_reference(sent.spec.settings.model)
    return Scorer(
        model, source or model, inputs, task.user, checked, sent.spec.settings.poisons(sent.round)
    )


def _unrepeatable(f: Network) -> set[str]:
    note = f"{f.unrepeatable} has no deterministic kernel, so a second run may differ"
    return {note} if f.unrepeatable else set()


def _module(task: EvalTask | AttackTask, sent: Broadcast, split: str) -> nn.Module:
    module = plain_module(sent.spec, sent.shared | sent.frozen | task.local, task.bn)
    seed_globals(sent.spec.settings.seed, "network", split, task.user, sent.round)
    return module


def _source(target: Network, sent: Broadcast, local: Arrays, bn: Statistics) -> Function:
    f = sent.spec.network(target.device)
    f.load(read_only(sent.shared | sent.frozen | local, f.device))
    model = sent.spec.scored(f, bn)
    return replace(model, f=lambda x: model.f(x.to(f.dtype, memory_format=f.layout)))
