"""All that a client needs in order to rebuild a trial's network, attack and method."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

from fedrbn_ray.attacks.pgd import PGD
from fedrbn_ray.config.schema import Settings
from fedrbn_ray.federated.batches import flip_and_rotate
from fedrbn_ray.methods.base import Method
from fedrbn_ray.methods.registry import make_method
from fedrbn_ray.models.network import Network
from fedrbn_ray.models.registry import architecture
from fedrbn_ray.utils.process_state import seed_globals
from fedrbn_ray.utils.randomness import stream, stream_seed


def _normalize(x: Tensor) -> Tensor:
    """Mean 0.5 and standard deviation 0.5."""
    return x.mul(2).sub_(1)


@dataclass(frozen=True, eq=False)
class TrialSpec:
    settings: Settings
    architecture: Callable[[], nn.Module]
    shuffle: bool = True
    random_start: bool = True
    fast: bool = True
    # Survives pickling, so that a client can tell whether the network that it holds still fits.
    id: uuid.UUID = field(default_factory=uuid.uuid4, init=False)

    @classmethod
    def of(cls, settings: Settings, num_classes: int) -> "TrialSpec":
        return cls(settings, architecture(settings.model, num_classes, settings.image_size))

    @property
    def method(self) -> Method:
        return make_method(self.settings)

    def network(self, device: torch.device | str = "cpu", kind: type[Network] = Network) -> Network:
        """The network before training."""
        seed_globals(self.settings.seed, "initial weights")
        normalize = _normalize if self._normalizes("pixel") else None
        return kind(self.architecture(), self.method.dual_bn, normalize, device, self.fast)

    def inputs(self, images: Tensor, f: Network) -> Tensor:
        """What the network and the attack see: pixels in [0, 1], unless the threat model is
        `released`, which normalises before the attack."""
        x = images.to(f.dtype, memory_format=f.layout)
        if images.dtype == torch.uint8:
            x /= 255
        return _normalize(x) if self._normalizes("released") else x

    def _normalizes(self, threat_model: str) -> bool:
        return self.settings.normalize == "half" and self.settings.threat_model == threat_model

    def augmentation(self, user: int, round_: int) -> Callable[[Tensor], Tensor] | None:
        if self.settings.augment == "none":
            return None
        return partial(flip_and_rotate, rng=stream(self.settings.seed, "augment", user, round_))

    def attack(self, device: torch.device, purpose: str, user: int, round_: int) -> PGD:
        start = self.generator(device, purpose, user, round_) if self.random_start else None
        return PGD(self.settings.epsilon, self.settings.attack_steps, start)

    def generator(
        self, device: torch.device, purpose: str, user: int, round_: int
    ) -> torch.Generator:
        seed = stream_seed(self.settings.seed, f"{purpose} attack", user, round_)
        return torch.Generator(device).manual_seed(seed)
