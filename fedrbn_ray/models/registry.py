"""From the `model` setting to the function that builds it."""

import pkgutil
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import chain

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from fedrbn_ray.config.catalogue import MODELS, TIMM
from fedrbn_ray.models.copying import copy_module, share_state
from fedrbn_ray.models.zoo import timm_model, torchvision_model
from fedrbn_ray.utils import plugins
from fedrbn_ray.utils.errors import InputError


def architecture(model: str, num_classes: int, image_size: int) -> Callable[[], nn.Module]:
    if model in MODELS:
        return partial(pkgutil.resolve_name(MODELS[model]), num_classes, image_size)
    if plugins.is_reference(model):
        return partial(_own, model, num_classes)
    build = timm_model if model.startswith(TIMM) else torchvision_model
    return partial(build, model, num_classes, image_size)


def _own(reference: str, num_classes: int) -> nn.Module:
    factory = plugins.load(reference)
    if isinstance(factory, nn.Module):
        raise InputError(f"{reference} is a network; name a function of num_classes that makes one")
    module = factory(num_classes=num_classes)
    if not isinstance(module, nn.Module):
        raise InputError(f"{reference} must return a torch.nn.Module, not {type(module).__name__}")
    for name, tensor in chain(module.named_parameters(), module.named_buffers()):
        if is_lazy(tensor):  # A lazy BN is no BatchNorm yet, and would silently stay single.
            raise InputError("the model has lazy layers; call it once before returning it")
        if tensor.is_complex():
            advice = "keep torch.view_as_real of it, and call view_as_complex in forward"
            raise InputError(f"the model's {name} is complex, and cannot be averaged; {advice}")
        if tensor.layout != torch.strided:
            advice = "keep it dense, and call to_sparse() in forward"
            raise InputError(f"the model's {name} is sparse, and cannot be stored; {advice}")
    # Copied only if it must be: a hook that names a layer would go on naming the original.
    return copy_module(module) if _reuses_layers(factory, num_classes) else module


@lru_cache(16)
def _reuses_layers(factory: Callable[..., nn.Module], num_classes: int) -> bool:
    with torch.random.fork_rng(()):
        return share_state(factory(num_classes=num_classes), factory(num_classes=num_classes))
