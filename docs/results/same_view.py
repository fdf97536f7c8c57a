"""`fatbn-carry` in which a perturbed image keeps the crop that its gradient was taken on."""

from dataclasses import replace

import numpy as np
import torch

from fedrbn_ray.federated.augmentation import AUGMENTATIONS
from fedrbn_ray.methods.fatbn_carry import FATBNCarry


class SameView(FATBNCarry):
    """No hook repeats an earlier augmentation, so it draws and applies its own."""

    def st_loss(self, step):
        draw, apply = AUGMENTATIONS[self.settings.augment]
        rng = np.random.default_rng(int(torch.randint(2**31, ())))
        if "images" not in step.kept:
            step.kept["images"] = torch.cat([batch.x for batch in step.batches()])
        if "views" not in step.kept:
            step.kept["views"] = torch.from_numpy(draw(rng, step.user.images))
        clean = step.indices[(len(step.y) + 1) // 2 :]
        step.kept["views"][clean] = torch.from_numpy(draw(rng, len(clean)))
        views = step.kept["views"][step.indices].numpy()
        x = apply(step.kept["images"][step.indices], views).contiguous(memory_format=step.f.layout)
        super().st_loss(replace(step, x=x, augment=lambda tensor: apply(tensor, views)))

    def end_user_round(self, user_round):
        user_round.kept.pop("images", None)
