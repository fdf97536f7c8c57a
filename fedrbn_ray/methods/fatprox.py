"""FATProx: FATAvg with FedProx's proximal term (Li et al. 2020)."""

import torch

from fedrbn_ray.methods.base import Method
from fedrbn_ray.methods.views import Step


class FATProx(Method):
    reads = ("prox_mu",)

    @torch.no_grad()
    def before_step(self, step: Step) -> None:
        """Adds the gradient of (μ/2)‖θ − θ_global‖²."""
        for name, parameter in step.f.parameters.items():
            if parameter.grad is not None:
                parameter.grad.add_(parameter - step.received[name], alpha=self.settings.prox_mu)
