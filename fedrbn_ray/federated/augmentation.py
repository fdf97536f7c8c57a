"""Random changes to a user's training images, drawn from the user's own stream."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from fedrbn_ray.models.transfers import to_device

_MOST_DEGREES = 30
_PADDING = 4


def crop_and_flip(images: Tensor, rng: np.random.Generator) -> Tensor:
    """As is usual on CIFAR: a crop from the image padded with black, mirrored half of the time."""
    count, _, height, width = images.shape
    draws = rng.integers([2 * _PADDING + 1] * 2 + [2], size=(count, 3))  # Image by image.
    top, left, flipped = to_device(draws.T[..., None], images.device)
    down, across = (torch.arange(side, device=images.device) for side in (height, width))
    rows, columns = top + down, left + across.where(flipped == 0, across.flip(0))
    each = torch.arange(count, device=images.device)[:, None, None]
    crops = pad(images, [_PADDING] * 4)[each, :, rows[:, :, None], columns[:, None, :]]
    return crops.permute(0, 3, 1, 2)


def flip_and_rotate(images: Tensor, rng: np.random.Generator) -> Tensor:
    """As the paper does on DomainNet. Rotation takes the nearest pixel, and fills with black."""
    # Late, since importing torchvision takes every actor seconds.
    from torchvision.transforms.v2.functional import horizontal_flip, rotate

    augmented = torch.empty_like(images)
    for place, image in enumerate(images):
        flipped = horizontal_flip(image) if rng.random() < 0.5 else image
        augmented[place] = rotate(flipped, rng.uniform(-_MOST_DEGREES, _MOST_DEGREES))
    return augmented


AUGMENTATIONS: dict[str, Callable[..., Tensor]] = {
    "crop-flip": crop_and_flip,
    "flip-rotate": flip_and_rotate,
}
