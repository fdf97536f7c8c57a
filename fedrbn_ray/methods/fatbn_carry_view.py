"""`fatbn-carry` for augmented data. A perturbation fits only the crop that its gradient was taken
on, so a perturbed image is shown in its last view again, and only a clean one in a new view."""

import torch
from torch import Tensor

from fedrbn_ray.methods.fatbn_carry import FATBNCarry
from fedrbn_ray.methods.views import Step


class FATBNCarryView(FATBNCarry):
    def st_loss(self, step: Step) -> None:
        if step.views.numel():
            if "views" not in step.kept:
                shape = step.user.images, step.views.shape[1]
                step.kept["views"] = step.views.new_full(shape, torch.nan)  # Not yet seen.
            views = step.kept["views"][step.indices]
            views[self._half(step) :] = torch.nan
            step = step.with_views(views)
            step.kept["views"][step.indices] = step.views
        super().st_loss(step)

    def _in_view(self, step: Step, signs: Tensor) -> Tensor:
        """δ is kept as it was shown, since its view does not change."""
        return signs
