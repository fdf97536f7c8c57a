"""Worst RA as a metric, so that a study can choose by it on validation images."""

import torch

from fedrbn_ray.attacks.nearest_classes import attack_nearest_classes
from fedrbn_ray.config.attack import Attack


@torch.no_grad()
def nearest(model, images, labels):
    """The percentage that is right when clean, and under the attack on the nearest classes."""
    model.requires_grad_(False).to(memory_format=torch.channels_last)
    right = model(images).argmax(1) == labels
    x, y = images[right].contiguous(memory_format=torch.channels_last), labels[right]
    if not len(y):
        return 0
    attacked = attack_nearest_classes(model, x, y, Attack("pgd", 8 / 255))
    return 100 * (model(attacked).argmax(1) == y).sum() / len(labels)
