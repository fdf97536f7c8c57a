"""Trying a model on made-up images before a run, which finds its faults and its cost."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from fedrbn_ray.config.catalogue import MODELS
from fedrbn_ray.federated.plain_loop import Verdict, compare_with_plain_loop
from fedrbn_ray.federated.spec import TrialSpec
from fedrbn_ray.models.dual_bn import bn_layers, without_moving_average
from fedrbn_ray.models.handling import Handling
from fedrbn_ray.models.interface import (
    DECLARATION,
    Normalization,
    candidates,
    declared_normalization,
    logits_key,
)
from fedrbn_ray.models.network import Mode, Network
from fedrbn_ray.utils.errors import InputError
from fedrbn_ray.utils.plugins import is_reference
from fedrbn_ray.utils.text import listed
from fedrbn_ray.utils.tracebacks import user_code

_OTHER_METHODS = "choose a method that needs none, such as fatavg, fatprox or trades"


class ModelFacts(NamedTuple):
    forward_macs: int
    weight_bytes: int
    handling: Handling
    notes: list[str]
    # For a method that works through BN, and one with dual BN: why it cannot, and what to know.
    bn_fault: str | None
    bn_notes: list[str]
    dual_bn_fault: str | None
    dual_bn_notes: list[str]


def forward_macs(f: Network, image_size: int) -> int:
    """F: the MACs of one image's convolutions and matrix products."""
    from torch.utils.flop_counter import FlopCounterMode  # Late, since it takes seconds.

    image = torch.zeros(1, 3, image_size, image_size, dtype=f.dtype, device=f.device)
    # Attention's fused kernels, which it takes when no gradient is asked for, go uncounted.
    image.requires_grad_()
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        f.plain("clean")(image.clone())  # A fast path may multiply less, or unseen by the counter.
    return int(counter.get_total_flops()) // (4 if f.handling.pairs else 2)


def _layer_macs(f: Network, image_size: int) -> int:
    """The same at once, for a shipped model, which multiplies in nothing but these layers."""
    macs: list[int] = []
    for layer in (each for each in f.module.modules() if isinstance(each, nn.Conv2d | nn.Linear)):
        layer.register_forward_hook(lambda of, _, y: macs.append(y.numel() * of.weight[0].numel()))
    f.plain("clean")(torch.zeros(1, 3, image_size, image_size))
    return sum(macs)


def made_up_images(spec: TrialSpec, f: Network, count: int) -> Tensor:
    side = spec.settings.image_size
    return spec.inputs(torch.rand(count, 3, side, side), f)


def model_notes(spec: TrialSpec) -> list[str]:
    """Noise may be meant, as a defence, so it is not refused."""
    if not is_reference(spec.settings.model):
        return []
    f = spec.network()
    model, x = f.fixed("clean"), made_up_images(spec, f, 4)
    note = (
        "the model is random in evaluation mode (is F.dropout missing `training=`?), so its scores "
        "are noisy, and the attacks too weak"
    )
    return [note] if not model(x).equal(model(x)) else []


def model_facts(spec: TrialSpec) -> ModelFacts:
    """Whatever the method and the threat model."""
    model, side = spec.settings.model, spec.settings.image_size
    neutral = spec.settings.model_copy(update={"method": "fatavg", "threat_model": "pixel"})
    spec = replace(spec, settings=neutral)
    with user_code(f"cannot build the model {model}"):
        f = spec.network()
    weight_bytes = sum(tensor.nbytes for tensor in f.tensors().values())
    if model in MODELS:  # The tests hold these to a plain loop.
        with user_code(f"the model {model} cannot run on images of 3×{side}×{side}"):
            macs = _layer_macs(f, side)
        return ModelFacts(macs, weight_bytes, spec.handling, [], None, [], None, [])

    if f.dtype not in (torch.float32, torch.float64):
        advice = "build it in float32, and pass --precision bf16"
        raise InputError(f"the model {model} has weights of {f.dtype}; {advice}")
    module = spec.module()
    spec = replace(spec, handling=_interface(spec, module))
    verdict = compare_with_plain_loop(spec)
    with user_code(f"cannot count the MACs of {model}"):
        macs = forward_macs(f := spec.network(), side)
    notes = [*_interface_notes(spec, f), *_training_notes(f, verdict)]
    bn, dual = _bn_findings(module, verdict), _dual_bn_findings(module, verdict)
    return ModelFacts(macs, weight_bytes, verdict.handling, notes, *bn, *dual)


def _interface(spec: TrialSpec, module: nn.Module) -> Handling:
    """What the model takes, by trying."""
    model, side = spec.settings.model, spec.settings.image_size
    normalization = declared_normalization(module) or spec.handling.normalization

    def logits(handling: Handling, images: int, mode: Mode) -> Tensor:
        with user_code(f"the model {model} cannot run on images of 3×{side}×{side}"):
            f = Network(spec.module(), False, handling, spec.num_classes)
            x = made_up_images(spec, f, images).requires_grad_(mode == "eval")
            result = f.fixed("clean")(x.clone()) if mode == "eval" else f(x, "clean", mode)
        if result.shape != (images, spec.num_classes):
            raise InputError(
                f"the model {model} must return logits of shape (images, {spec.num_classes}), but "
                f"for {images} images returns {tuple(result.shape)}"
            )
        return result

    try:
        trained = logits(handling := Handling(), 2, "train")
    except InputError as in_colour:
        try:
            trained = logits(handling := Handling(grey=True), 2, "train")
        except InputError:
            raise in_colour from in_colour.__cause__
    tested = logits(handling, 2, "eval")
    if any(each.min() >= 0 and (each.sum(1) - 1).abs().max() < 1e-5 for each in (trained, tested)):
        raise InputError(
            f"the model {model} returns probabilities, which would weaken the loss and the attack; "
            "leave its softmax out"
        )
    if not tested.requires_grad:
        raise InputError(
            f"the model {model} lets no gradient reach the images, so no attack could work; "
            "replace its torch.no_grad() or detach() by requires_grad_(False) on the weights"
        )
    if handling.grey and max(map(len, normalization or spec.normalization)) > 1:
        advice = f"give its {DECLARATION} one mean and one deviation, or pass --normalize half"
        raise InputError(f"the model {model} takes one channel, but is normalised for 3; {advice}")
    try:
        logits(handling, 1, "eval")
    except InputError:
        handling = handling._replace(pairs=True)
    return handling._replace(normalization=normalization)


def _interface_notes(spec: TrialSpec, f: Network) -> Iterator[str]:
    if spec.handling.grey:
        yield "the model takes one channel, so images are made grey after the attack"
    shape = 2, spec.num_classes
    output = f.module(f.preprocess(made_up_images(spec, f, 2)))
    if not isinstance(output, Tensor) and len(candidates(output, shape)) > 1:
        used = logits_key(output, shape)
        yield f"the model returns several sets of logits, and only [{used!r}] is trained and scored"
    for about in (getattr(m, "pretrained_cfg", {}) for m in f.module.modules()):
        published = "mean" in about and Normalization.of(about["mean"], about["std"])
        if published and not spec.handling.normalization and published != spec.normalization:
            advice = f"if the model does not apply it itself, set its {DECLARATION}"
            yield f"timm's weights expect a mean of {about['mean']}, and get another; {advice}"


def _training_notes(f: Network, verdict: Verdict) -> Iterator[str]:
    if verdict.counters:
        counters = listed(verdict.counters, 4)
        yield f"{counters} starts anew for every user and round, as it is not in a buffer"
    if verdict.flat:
        yield "the model's gradient at the images is 0, so PGD cannot attack it and RA is too high"
    if len(f.parameters) < len(f.all_parameters):
        yield "part of the model is frozen, but MACs count a whole backward pass"


def _bn_findings(module: nn.Module, verdict: Verdict) -> tuple[str | None, list[str]]:
    scripts = ((n, m) for n, m in module.named_modules() if isinstance(m, torch.jit.ScriptModule))
    if hidden := [name for name, layer in scripts if hasattr(layer, "running_mean")]:
        fault = f"has it inside TorchScript ({listed(hidden, 4)}), where it cannot be local or dual"
        return f"{fault}; build that part without torch.jit, or choose fatavg", []
    if not (layers := bn_layers(module)):
        return f"has none; {_OTHER_METHODS}", []
    notes = []
    if frozen := verdict.frozen_bn:
        notes.append(
            f"{len(frozen)} of {len(layers)} BN layers are frozen or unused ({listed(frozen, 3)}), "
            "so their statistics are the same for all users"
        )
    if moving := verdict.moving_buffers:
        notes.append(
            f"{listed(moving, 4)} move outside any BN layer, so are neither local nor dual"
        )
    return None, notes


def _dual_bn_findings(module: nn.Module, verdict: Verdict) -> tuple[str | None, list[str]]:
    if verdict.dual_bn_fault:
        return f"cannot have it dual, as {verdict.dual_bn_fault}", []
    if len(verdict.frozen_bn) == len(bn_layers(module)):
        fault = "keeps all of it frozen, so BN_a could never differ from BN_c"
        return f"{fault}; let a BN layer train, or {_OTHER_METHODS}", []
    changed = list(without_moving_average(module))
    note = f"dual BN gave {listed(changed, 3)} a moving average, which the model did not have"
    return None, [note] if changed else []
