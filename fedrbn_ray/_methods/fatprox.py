"""FATProx: FATAvg with FedProx's proximal term (Li et al. 2020)."""

import torch
from torch import Tensor

from fedrbn_ray._methods.base import Method, Step


class FATProx(Method):
    reads = ("prox_mu",)

    def at_loss(self, step: Step) -> None:
        self._pull_back(step, super().at_loss(step))

    def st_loss(self, step: Step) -> None:
        self._pull_back(step, super().st_loss(step))

    @torch.no_grad()
    def _pull_back(self, step: Step, loss: Tensor | None) -> None:
        """Leaves the gradient of loss + (μ/2)‖θ − θ_global‖²."""
        assert loss is not None
        loss.backward()
        for name, parameter in step.f.parameters.items():
            if parameter.grad is not None:
                parameter.grad.add_(parameter - step.received[name], alpha=self.settings.prox_mu)
