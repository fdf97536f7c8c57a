"""A user's local epoch: the one training loop, for every method."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from fedrbn_ray._federation.batches import Batches
from fedrbn_ray._federation.messages import Broadcast, TrainTask
from fedrbn_ray._methods.base import Losses, Step
from fedrbn_ray._models.network import Network
from fedrbn_ray._random import stream, stream_seed


def local_epoch(
    f: Network,
    batches: Batches,
    broadcast: Broadcast,
    task: TrainTask,
    received: Mapping[str, Tensor],
    kept: dict[str, Tensor],
) -> Losses:
    """Each loss's sum over each batch. They stay on the device, so the host never waits for it."""
    recipe, user, round_ = broadcast.recipe, task.user, broadcast.round
    settings, method = recipe.settings, recipe.method
    backward = method.at_backward if user.at else method.st_backward
    attack = recipe.attack(f.device, "train", user.id, round_)
    # For the network's own draws, such as dropout.
    torch.manual_seed(stream_seed(settings.seed, "network", user.id, round_))
    rows = user.train
    if recipe.shuffle:
        rows = stream(settings.seed, "order", user.id, round_).permutation(rows)

    losses = defaultdict(list)
    for images, y in batches(rows, settings.batch_size, recipe.augmentation(user.id, round_)):
        step = Step(f, recipe.inputs(images, f), y, attack, task.calibrate, received, kept)
        for name, loss in backward(step).items():
            losses[name].append(loss.detach() * len(y))
        f.descend(settings.lr)
    return {name: torch.stack(terms) for name, terms in losses.items()}
