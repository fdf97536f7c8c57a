"""What the reader of a result must know of its model, and why a method cannot use that model."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fedrbn_ray.federated.plain_loop import Verdict
from fedrbn_ray.federated.spec import TrialSpec
from fedrbn_ray.models.dual_bn import bn_layers, without_moving_average
from fedrbn_ray.models.interface import DECLARATION, candidates, logits_key
from fedrbn_ray.models.quirks import Normalization
from fedrbn_ray.utils.text import listed

_OTHER_METHODS = "choose a method that needs none, such as fatavg, fatprox or trades"


class Findings(NamedTuple):
    fault: str | None = None  # It follows "works through BatchNorm, and the model …".
    notes: Sequence[str] = ()


def interface_notes(spec: TrialSpec, module: nn.Module, output: Any) -> Iterator[str]:
    """`output` is the module's, in training, for two images."""
    if spec.quirks.grey:
        yield "the model takes one channel, so images are made grey after the attack"
    shape = 2, spec.num_classes
    if not isinstance(output, Tensor) and len(candidates(output, shape)) > 1:
        used = logits_key(output, shape)
        yield f"the model returns several sets of logits, and only [{used!r}] is trained and scored"
    for about in (getattr(layer, "pretrained_cfg", None) or {} for layer in module.modules()):
        published = "mean" in about and Normalization.of(about["mean"], about["std"])
        if published and not spec.quirks.normalization and published != spec.normalization:
            advice = f"if the model does not apply it itself, set its {DECLARATION}"
            yield f"timm's weights expect a mean of {about['mean']}, and get another; {advice}"


def training_notes(module: nn.Module, verdict: Verdict) -> Iterator[str]:
    if verdict.counters:
        counters = listed(verdict.counters, 4)
        yield f"{counters} starts anew for every user and round, as it is not in a buffer"
    if not all(weight.requires_grad for weight in module.parameters()):
        yield "part of the model is frozen, but MACs count a whole backward pass"


def bn_findings(module: nn.Module, verdict: Verdict) -> Findings:
    scripts = ((n, m) for n, m in module.named_modules() if isinstance(m, torch.jit.ScriptModule))
    if hidden := [name for name, layer in scripts if hasattr(layer, "running_mean")]:
        fault = f"has it inside TorchScript ({listed(hidden, 4)}), where it cannot be local or dual"
        return Findings(f"{fault}; build that part without torch.jit, or choose fatavg")
    if not (layers := bn_layers(module)):
        return Findings(f"has none; {_OTHER_METHODS}")
    notes = []
    if frozen := verdict.frozen_bn:
        notes.append(
            f"{len(frozen)} of {len(layers)} BN layers are frozen or unused ({listed(frozen, 3)}), "
            "so their statistics are the same for all users"
        )
    if moving := listed(verdict.quirks.moving_buffers, 4):
        notes.append(f"buffers outside BatchNorm move in training, and stay shared: {moving}")
    return Findings(notes=notes)


def dual_bn_findings(module: nn.Module, verdict: Verdict) -> Findings:
    if verdict.dual_bn_fault:
        return Findings(f"cannot have it dual, as {verdict.dual_bn_fault}")
    if len(verdict.frozen_bn) == len(bn_layers(module)):
        fault = "keeps all of it frozen, so BN_a could never differ from BN_c"
        return Findings(f"{fault}; let a BN layer train, or {_OTHER_METHODS}")
    changed = listed(list(without_moving_average(module)), 3)
    note = f"dual BN gave {changed} a moving average, which the model did not have"
    return Findings(notes=[note] if changed else [])
