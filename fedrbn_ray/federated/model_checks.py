"""Trying a model on made-up images before a run, which finds its faults and its cost."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from fedrbn_ray.config.catalogue import MODELS
from fedrbn_ray.federated.spec import TrialSpec
from fedrbn_ray.models.network import Network
from fedrbn_ray.utils.errors import InputError
from fedrbn_ray.utils.plugins import is_reference
from fedrbn_ray.utils.tracebacks import user_code


class ModelFacts(NamedTuple):
    forward_macs: int
    weight_bytes: int
    has_bn: bool


def forward_macs(f: Network, image_size: int) -> int:
    """F: the MACs of one image's convolutions and matrix products."""
    from torch.utils.flop_counter import FlopCounterMode  # Late, since it takes seconds.

    image = torch.zeros(1, 3, image_size, image_size, dtype=f.dtype, device=f.device)
    # Attention's fused kernels, which it takes when no gradient is asked for, go uncounted.
    image.requires_grad_()
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        f.plain("clean")(image)  # A fast path may multiply less, or unseen by the counter.
    return int(counter.get_total_flops()) // 2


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


def model_facts(spec: TrialSpec, num_classes: int) -> ModelFacts:
    model, side = spec.settings.model, spec.settings.image_size
    with user_code(f"cannot build the model {model}"):
        f = spec.network()
    with user_code(f"the model {model} cannot run on images of 3×{side}×{side}"):
        for mode in ("train", "eval"):
            logits = f(made_up_images(spec, f, 2), "clean", mode).detach()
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
        count = _layer_macs if model in MODELS else forward_macs
        return ModelFacts(count(f, side), weight_bytes, bool(f.bn_layers))
