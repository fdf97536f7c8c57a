"""Known ways to train robustly at little cost, for FATBN's ST users."""

from dataclasses import replace

import torch
from pydantic import PositiveInt
from torch import Tensor
from torch.nn.functional import cross_entropy

from fedrbn_ray.config.schema import Settings
from fedrbn_ray.methods.baselines import FATBN
from fedrbn_ray.methods.views import Step


def pixel_step(settings: Settings, x: Tensor) -> float:
    """Returns the factor that gives an image's signs the length ε."""
    return settings.epsilon / (x[0].numel() ** 0.5 if settings.norm == "l2" else 1.0)


class FATBNFGSM(FATBN):
    """FATBN whose ST users attack half of each batch with one step. So it is not attack-free."""

    def st_loss(self, step: Step) -> Tensor:
        half = (len(step.y) + 1) // 2  # With all of the batch attacked, SA is lower.
        # From a uniform start, by 1.25·ε: the FGSM of Wong et al. 2020.
        fgsm = replace(step._pgd, steps=1, step_size=None)
        attacked = fgsm(step.f.fixed("adv"), step.x[:half], step.y[:half])
        mixed = cross_entropy(step.f(torch.cat([attacked, step.x[half:]]), "adv"), step.y)
        step.log(mixed=mixed)
        return mixed


class FATBNNFGSM(FATBN):
    """FATBN whose ST users run N-FGSM (de Jorge et al. 2022): strong noise, and no projection."""

    def st_loss(self, step: Step) -> Tensor:
        size = pixel_step(self.settings, step.x)
        noise = torch.empty_like(step.x).uniform_(-2 * size, 2 * size)
        noisy = (step.x + noise).clamp(0, 1).requires_grad_()
        # With the batch's own statistics, as in the authors' code.
        (gradient,) = torch.autograd.grad(cross_entropy(step.f(noisy), step.y), noisy)
        step.f.passes.update(backward=-len(noisy), attack=len(noisy))  # No weight got a gradient.
        attacked = noisy.detach().add(gradient.sign(), alpha=size).clamp(0, 1)
        adv = cross_entropy(step.f(attacked), step.y)
        step.log(adv=adv)
        return adv


class FATBNFree(FATBN):
    """FATBN whose ST users run Free AT (Shafahi et al. 2019). Replays take the places of the
    batches that follow, so a round costs what standard training does."""

    replays: PositiveInt = 4
    _steps = 0

    def st_loss(self, step: Step) -> None:
        if self._steps % step._steps_an_epoch % self.replays == 0:
            self._held = step
        self._steps += 1
        x, y = self._held.x[: len(step.y)], self._held.y[: len(step.y)]
        if "signs" not in step.kept:  # δ/ε passes from batch to batch. A last one may be longer.
            shape = self.settings.batch_size + 1, *x.shape[1:]
            step.kept["signs"] = x.new_zeros(shape, dtype=torch.int8)
        kept = step.kept["signs"][: len(x)]
        signs = kept.to(x.dtype).requires_grad_()
        shown = x.add(signs, alpha=pixel_step(self.settings, x)).clamp(0, 1)
        adv = cross_entropy(step.f(shown), y)
        step.log(adv=adv)
        adv.backward()
        assert signs.grad is not None
        kept.copy_((kept + signs.grad.sign()).clamp(-1, 1))
