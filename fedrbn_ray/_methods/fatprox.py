"""FATProx: FATAvg with FedProx's proximal term (Li et al. 2020)."""

import torch

from fedrbn_ray._methods.base import Losses, Method, Step


class FATProx(Method):
    own_settings = ("prox_mu",)

    def at_backward(self, step: Step) -> Losses:
        losses = super().at_backward(step)
        self._pull_back(step)
        return losses

    def st_backward(self, step: Step) -> Losses:
        losses = super().st_backward(step)
        self._pull_back(step)
        return losses

    @torch.no_grad()
    def _pull_back(self, step: Step) -> None:
        """Adds the gradient of (μ/2)‖θ − θ_global‖²."""
        for name, parameter in step.f.module.named_parameters():
            if parameter.grad is not None:
                parameter.grad.add_(parameter - step.received[name], alpha=self.settings.prox_mu)
