"""FATBN whose ST users keep a perturbation for each image, and move it with training's own
gradient. It is akin to free adversarial training (Shafahi et al. 2019) without the replay, and
to ATTA (Zheng et al. 2020) without the attack."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, pad

from fedrbn_ray.methods.baselines import FATBN
from fedrbn_ray.methods.calfat import CalFAT
from fedrbn_ray.methods.cheap import pixel_step
from fedrbn_ray.methods.views import Step

_DIGITS = 5  # Of base 3, in a byte.
_ZEROS = 3**_DIGITS // 2  # The byte whose digits are all 1, which stands for 0.


class FATBNCarry(FATBN):
    def st_loss(self, step: Step) -> None:
        """Runs the backward pass itself, and so returns no loss."""
        half, signs = self._half(step), step.x.new_zeros(step.x.shape)  # δ/ε
        if "signs" in step.kept:
            kept = _unpack(step.kept["signs"][step.indices[:half]])
            signs.flatten(1)[:half] = kept[:, : step.x[0].numel()]
        in_view = self._in_view(step, signs.requires_grad_())
        shown = step.x.add(in_view, alpha=pixel_step(self.settings, step.x))
        with torch.no_grad():  # The gradient is that at the clipped image.
            shown[:half].clamp_(0, 1)
        mixed = self._loss(step, shown, half)
        step.log(mixed=mixed)
        mixed.backward()
        assert signs.grad is not None
        moved = (signs.detach() + signs.grad.sign_()).clamp_(-1, 1)
        packed = _pack(moved.flatten(1))
        if "signs" not in step.kept:
            step.kept["signs"] = packed.new_full((step.user.images, packed.shape[1]), _ZEROS)
        step.kept["signs"][step.indices] = packed

    def _half(self, step: Step) -> int:
        """So many images come perturbed. They are a random half, since batches are shuffled."""
        return (len(step.y) + 1) // 2

    def _in_view(self, step: Step, signs: Tensor) -> Tensor:
        """δ is kept on the whole image, and autograd moves the gradient back to it."""
        return step.augment(signs)

    def _loss(self, step: Step, shown: Tensor, half: int) -> Tensor:
        """Both halves share one BN batch. The variants in results/ treat them apart."""
        return cross_entropy(step.f(shown), step.y)


class FATBNCarryView(FATBNCarry):
    """This is for augmented data. A perturbation fits only the crop that its gradient was taken on,
    so a perturbed image is shown in its last view again, and only a clean one in a new view."""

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


class CalFATCarry(FATBNCarryView, CalFAT):
    """CalFAT whose ST users keep perturbations. It is for label skew, so BN is shared."""

    local_bn: bool = False

    def _loss(self, step: Step, shown: Tensor, half: int) -> Tensor:
        return cross_entropy(self._calibrated(step, shown, "clean"), step.y)


def _pack(signs: Tensor) -> Tensor:
    """Packs rows of -1, 0 and 1 into bytes. Floats hold them exactly, and are the fastest."""
    digits = pad(signs, (0, -signs.shape[1] % _DIGITS)).view(len(signs), _DIGITS, -1)
    return digits.mul_(_powers(signs.device)).sum(1).add_(_ZEROS).to(torch.uint8)


def _unpack(packed: Tensor) -> Tensor:
    shifted = (packed[:, None].float() / _powers(packed.device)).floor_()
    shifted[:, :-1] -= 3 * shifted[:, 1:]
    return shifted.sub_(1).flatten(1)


def _powers(device: torch.device) -> Tensor:
    return (3 ** torch.arange(_DIGITS, device=device)[:, None]).float()
