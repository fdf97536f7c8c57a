"""From the `model` setting to the function that builds it."""

import copy
import pkgutil
from collections.abc import Callable
from functools import partial

from torch import nn

from fedrbn_ray.config.catalogue import MODELS
from fedrbn_ray.utils import plugins
from fedrbn_ray.utils.errors import InputError, unknown


def architecture(model: str, num_classes: int, image_size: int) -> Callable[[], nn.Module]:
    if model in MODELS:
        return partial(pkgutil.resolve_name(MODELS[model]), num_classes, image_size)
    if plugins.is_reference(model):
        return partial(_own, model, num_classes)
    return partial(_torchvision, model, num_classes, image_size)


def _own(reference: str, num_classes: int) -> nn.Module:
    factory = plugins.load(reference)
    if isinstance(factory, nn.Module):
        raise InputError(f"{reference} is a network; name a function of num_classes that makes one")
    module = factory(num_classes=num_classes)
    if not isinstance(module, nn.Module):
        raise InputError(f"{reference} must return a torch.nn.Module, not {type(module).__name__}")
    return copy.deepcopy(module)  # It may hand out the same layers every time.


def _torchvision(model: str, num_classes: int, image_size: int) -> nn.Module:
    from torchvision import models  # Late, since it takes every actor seconds.

    name, names = model.lower().replace("-", "_"), models.list_models(module=models)
    if name not in names:
        others = "torchvision's classifiers, such as resnet18, or give module:factory"
        advice = f"choose from {', '.join(MODELS)} and {others}"
        raise InputError(unknown("model", model, [*MODELS, *names], advice))
    options: dict[str, int] = {"image_size": image_size} if name.startswith("vit_") else {}
    if name in ("googlenet", "inception_v3"):  # Their extra heads would return several logits.
        options = {"aux_logits": False, "init_weights": True}
    module: nn.Module = models.get_model(name, weights=None, num_classes=num_classes, **options)
    return module
