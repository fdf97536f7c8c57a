"""A user's local epochs: the one training loop, for every method."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from fedrbn_ray._federation.batches import Batches
from fedrbn_ray._federation.messages import Broadcast, TrainTask
from fedrbn_ray._federation.sgd import descent
from fedrbn_ray._methods.base import Step, backward
from fedrbn_ray._models.network import Network
from fedrbn_ray._plugins import is_reference
from fedrbn_ray._random import seed_globals, stream


def local_epochs(
    f: Network,
    batches: Batches,
    broadcast: Broadcast,
    task: TrainTask,
    received: Mapping[str, Tensor],
    kept: dict[str, Tensor],
) -> dict[str, tuple[Tensor, int]]:
    """Each loss's sum over each batch, and the images in those sums. The sums stay on the device,
    so the host never waits for it."""
    recipe, user, round_ = broadcast.recipe, task.user, broadcast.round
    settings, descend = recipe.settings, descent(f, recipe.settings, round_)
    seed_globals(settings.seed, "network", user.id, round_)  # For dropout, say.
    method, order = recipe.method, stream(settings.seed, "order", user.id, round_)
    if is_reference(settings.method):  # It may differentiate by the weights in any way.
        f.form_gradients()
    augment = recipe.augmentation(user.id, round_)
    step = partial(
        Step,
        f,
        round=round_,
        user=task.info,
        class_counts=batches.class_counts(user.train),
        calibrate=task.calibrate,
        received=received,
        kept=kept,
        _pgd=recipe.attack(f.device, "train", user.id, round_),
    )

    sums, counts = defaultdict(list), defaultdict[str, int](int)
    for _ in range(settings.local_epochs):
        rows = order.permutation(user.train) if recipe.shuffle else user.train
        for images, y in batches(rows, settings.batch_size, augment):
            for name, loss in backward(method, step(recipe.inputs(images, f), y)).items():
                sums[name].append(loss * len(y))
                counts[name] += len(y)
            descend()
    return {name: (torch.stack(terms), counts[name]) for name, terms in sums.items()}
