"""Random changes to a user's training images, drawn from the user's own stream."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from fedrbn_ray.models.transfers import to_device

_MOST_DEGREES = 30
_PADDING = 4
_CROP_CHOICES = (2 * _PADDING + 1, 2 * _PADDING + 1, 2)  # Top, left and mirror.
_TURN_RANGE = (0, -_MOST_DEGREES), (1, _MOST_DEGREES)  # A coin and an angle.


class Augmentation(NamedTuple):
    """Each only moves pixels, and fills with 0. So it can move a perturbation with its image."""

    draw: Callable[[np.random.Generator, int], NDArray[Any]]  # A row for each image.
    apply: Callable[[Tensor, NDArray[Any]], Tensor]
    allows: Callable[[NDArray[Any]], bool]  # Whether it could have drawn these rows.


def _crops(rng: np.random.Generator, count: int) -> NDArray[Any]:
    return rng.integers(_CROP_CHOICES, size=(count, 3))


def _are_crops(rows: NDArray[Any]) -> bool:
    return bool(((rows >= 0) & (rows < _CROP_CHOICES) & (rows == rows.round())).all())


def _crop_and_flip(images: Tensor, draws: NDArray[Any]) -> Tensor:
    """As is usual on CIFAR: a crop from the image padded with black, mirrored half of the time."""
    _, channels, height, width = images.shape
    top, left, flipped = to_device(draws.T[..., None].astype(np.int64), images.device)
    down, across = (torch.arange(side, device=images.device) for side in (height, width))
    rows, columns = top + down, left + across.where(flipped == 0, across.flip(0))
    places = (rows[:, :, None] * (width + 2 * _PADDING) + columns[:, None, :]).flatten(1)
    padded = pad(images.contiguous(), [_PADDING] * 4).flatten(2)
    return padded.gather(2, places[:, None].expand(-1, channels, -1)).view(images.shape)


def _turns(rng: np.random.Generator, count: int) -> NDArray[Any]:
    return rng.uniform(*_TURN_RANGE, size=(count, 2))


def _are_turns(rows: NDArray[Any]) -> bool:
    return np.array_equal(rows, rows.clip(*_TURN_RANGE))


def _flip_and_rotate(images: Tensor, draws: NDArray[Any]) -> Tensor:
    """As the paper does on DomainNet. Rotation takes the nearest pixel, and fills with black."""
    # Late, since importing torchvision takes every actor seconds.
    from torchvision.transforms.v2.functional import horizontal_flip, rotate

    augmented = torch.empty_like(images)
    for place, (image, (coin, degrees)) in enumerate(zip(images, draws.tolist(), strict=True)):
        augmented[place] = rotate(horizontal_flip(image) if coin < 0.5 else image, degrees)
    return augmented


AUGMENTATIONS = {
    "crop-flip": Augmentation(_crops, _crop_and_flip, _are_crops),
    "flip-rotate": Augmentation(_turns, _flip_and_rotate, _are_turns),
}
