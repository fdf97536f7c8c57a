"""The classifiers of torchvision and timm, and their published weights.

Both are imported late, since they take every actor seconds.
"""

from pathlib import PurePosixPath
from typing import Any

from torch import nn

from fedrbn_ray.config.catalogue import MODELS, TIMM
from fedrbn_ray.models.arrays import Tensors
from fedrbn_ray.models.interface import DECLARATION
from fedrbn_ray.models.quirks import NORMALIZATIONS, Normalization
from fedrbn_ray.utils.errors import InputError, require, unknown

PRETRAINED = "pretrained"
_INCEPTIONS = ("googlenet", "inception_v3")


def torchvision_model(model: str, num_classes: int, image_size: int) -> nn.Module:
    from torchvision import models

    name = _torchvision_name(model)
    options: dict[str, int] = {"image_size": image_size} if name.startswith("vit_") else {}
    if name in _INCEPTIONS:  # Their extra heads would get no loss.
        options = {"aux_logits": False, "init_weights": True}
    module: nn.Module = models.get_model(name, weights=None, num_classes=num_classes, **options)
    return module


def _torchvision_name(model: str) -> str:
    from torchvision import models

    name, names = model.lower().replace("-", "_"), models.list_models(module=models)
    if name not in names:
        others = (
            f"torchvision's classifiers, such as resnet18, or give {TIMM}NAME or module:factory"
        )
        advice = f"choose from {', '.join(MODELS)} and {others}"
        raise InputError(unknown("model", model, [*MODELS, *names], advice))
    return name


def torchvision_weights(model: str) -> dict[str, Any]:
    """By all that may name them: `pretrained`, a name such as IMAGENET1K_V1, and their file's."""
    from torchvision import models

    known = models.get_model_weights(_torchvision_name(model))
    files = {PurePosixPath(weights.url).name: weights for weights in known}
    return {PRETRAINED: known.DEFAULT, **known.__members__, **files}


def torchvision_tensors(model: str, weights: Any) -> Tensors:
    """Through the builder, which knows the old names in some of the files."""
    from torchvision import models

    return dict(models.get_model(_torchvision_name(model), weights=weights).state_dict())


def torchvision_normalization(model: str, weights: Any) -> Normalization:
    if _torchvision_name(model) in _INCEPTIONS:  # What their `transform_input` comes to.
        return NORMALIZATIONS["half"]
    transform = weights.transforms()
    return Normalization.of(transform.mean, transform.std)


def timm_model(
    model: str, num_classes: int | None, image_size: int, pretrained: bool = False
) -> nn.Module:
    require("timm", f"the model {model}", extra="timm")
    import timm

    if not timm.is_model(name := model.removeprefix(TIMM)):
        raise InputError(unknown("timm model", name, timm.list_models(), "see timm.list_models()"))
    about = timm.models.get_pretrained_cfg(name)
    options: dict[str, Any] = {"img_size": image_size} if about and about.fixed_input_size else {}
    module = timm.create_model(name, pretrained, num_classes=num_classes, **options)
    if about:
        setattr(module, DECLARATION, (about.mean, about.std))
    return module
