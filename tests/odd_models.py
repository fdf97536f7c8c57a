"""Models for 8×8 images that do what real ones do. Most are `Base`, written another way."""

from collections import OrderedDict
from types import SimpleNamespace

import loralib
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint


class Base(nn.Module):
    def __init__(self, num_classes, channels=3, **bn):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(channels, 4, 3, 2, 1), nn.BatchNorm2d(4, **bn)
        self.mix, self.bn2 = nn.Linear(64, 6), nn.BatchNorm1d(6, **bn)
        self.head = nn.Linear(6, num_classes)

    def body(self, x):
        return self.bn2(self.mix(self.bn(self.conv(x)).tanh().flatten(1))).tanh()

    def forward(self, x):
        return self.head(self.body(x))


def lora(num_classes, merge=True):
    net = Base(num_classes)
    net.mix = loralib.Linear(64, 6, r=2, lora_alpha=8, merge_weights=merge)
    return net


def lora_apart(num_classes):
    return lora(num_classes, merge=False)


class Checkpointed(Base):
    reentrant = False

    def body(self, x):
        return checkpoint(super().body, x, use_reentrant=self.reentrant)


class Reentrant(Checkpointed):
    reentrant = True


class FrozenBN(Base):
    frozen = ("bn", "bn2")

    def train(self, mode=True):
        super().train(mode)
        for name in self.frozen:
            getattr(self, name).eval()


class HalfFrozenBN(FrozenBN):
    frozen = ("bn",)


class FreezesInForward(Base):
    def body(self, x):
        self.bn.eval(), self.bn2.eval()
        return super().body(x)


class ThawsInForward(Base):
    def body(self, x):
        self.bn.train()
        return super().body(x)


class OwnEval(Base):
    """`train(False)` would not call this."""

    scale = 1

    def eval(self):
        super().eval()
        self.scale = 1 + self.head.weight.detach().square().sum()

    def train(self, mode=True):
        self.scale = 1
        return super().train(mode)

    def body(self, x):
        return super().body(x) * self.scale


def scripted(num_classes):
    net = Base(num_classes)
    net.bn = torch.jit.script(nn.Sequential(net.bn))
    return net


def scripted_and_frozen(num_classes):
    net = scripted(num_classes)
    for weight in net.bn.parameters():
        weight.requires_grad = False
    return net


class NoGrad(Base):
    @torch.no_grad()
    def body(self, x):
        return super().body(x)


class Rounds(Base):
    def body(self, x):
        return super().body((8 * x).round() / 8)


class Squeezes(Base):
    def forward(self, x):
        return super().forward(x).squeeze().log_softmax(dim=1)


def old_weight_norm(num_classes):
    net = Base(num_classes)
    nn.utils.weight_norm(net.head)
    return net


def pruned(num_classes):
    net = Base(num_classes)
    prune.l1_unstructured(net.mix, "weight", 0.5)
    return net


def masked_gradient(num_classes):
    net = Base(num_classes)
    net.mix.weight.register_hook(lambda gradient: gradient.tril())
    return net


def hook_that_names_a_layer(num_classes):
    net = Base(num_classes)
    net.mix.register_forward_hook(lambda _, __, y: y * net.head.weight.sum())
    return net


class KeepsAnAverage(Base):
    """A parameter without a gradient that moves all the same."""

    def __init__(self, num_classes):
        super().__init__(num_classes)
        self.centre = nn.Parameter(torch.zeros(6), requires_grad=False)

    def body(self, x):
        features = super().body(x)
        if self.training:
            self.centre.data.lerp_(features.detach().abs().mean(0), 0.1)
        return features - self.centre


def batch_statistics(num_classes):
    return Base(num_classes, track_running_stats=False)


def cumulative(num_classes):
    return Base(num_classes, momentum=None)


class AsDict(Base):
    def forward(self, x):
        return {"features": (features := self.body(x)), "logits": self.head(features)}


class AsTuple(Base):
    def forward(self, x):
        return (features := self.body(x)), self.head(features)


class AsObject(Base):
    def forward(self, x):
        return SimpleNamespace(logits=super().forward(x))


class Auxiliary(Base):
    def forward(self, x):
        logits = super().forward(x)
        return (logits, -logits) if self.training else logits


class AuxiliaryFirst(Base):
    def forward(self, x):
        logits = super().forward(x)
        return (self.conv(x).mean((2, 3))[:, :3], logits) if self.training else logits


class Masks(Base):
    def __init__(self, num_classes):
        super().__init__(num_classes)
        self.register_buffer("mask", torch.tensor([-torch.inf, -3e38, -2, -0.5, 1e-15, 0]))
        self.order = nn.Parameter(torch.arange(6).flip(0), requires_grad=False)

    def body(self, x):
        return (super().body(x) + self.mask).softmax(1)[:, self.order]


def with_complex(num_classes):
    (net := Base(num_classes)).mix.register_buffer("phase", torch.ones(2, dtype=torch.cfloat))
    return net


def with_sparse(num_classes):
    (net := Base(num_classes)).register_buffer("graph", torch.eye(2).to_sparse())
    return net


class Prototypes(Base):
    """Its head is a parameter of the root, beside one that is not."""

    def __init__(self, num_classes):
        super().__init__(num_classes)
        self.head = nn.Identity()
        self.shift, self.centres = (
            nn.Parameter(torch.rand(6)),
            nn.Parameter(torch.rand(num_classes, 6)),
        )

    def forward(self, x):
        return (self.body(x) + self.shift) @ self.centres.T


def wrapped(num_classes):
    return nn.Sequential(OrderedDict(outer=nn.Sequential(OrderedDict(clean_net=Base(num_classes)))))


class CachesWhenLoaded(Base):
    def __init__(self, num_classes):
        super().__init__(num_classes)
        self.refresh()
        self.register_load_state_dict_post_hook(lambda net, _: net.refresh())

    def refresh(self):
        self.norm = self.head.weight.detach().abs().sum()

    def forward(self, x):
        return super().forward(x) * self.norm


class TwoHeads(Base):
    def forward(self, x):
        return {"a": (logits := super().forward(x)), "b": -logits}


def grey(num_classes):
    return Base(num_classes, channels=1)


class NormalizesItself(Base):
    fedrbn_normalize = "none"

    def body(self, x):
        return super().body(x * 2 - 1)


class OwnStatistics(Base):
    fedrbn_normalize = (0.1, 0.2, 0.3), 0.25


class InBytes(Base):
    fedrbn_normalize = (123, 116, 103), 58


class Counts(Base):
    """Its warm-up is too long for any check to see the end of."""

    calls, warm_up = 0, 50

    def body(self, x):
        self.calls += self.training
        return super().body(x) * (1 + (self.calls > self.warm_up))


class Anneals(Counts):
    warm_up = 3


class Remembers(Base):
    mean = 0

    def body(self, x):
        if self.training:
            self.mean = 0.5 * self.mean + x.detach().square().mean(0)
        return super().body(x - self.mean)


class CachesUntilLoaded(Base):
    def __init__(self, num_classes):
        super().__init__(num_classes)
        self.norm = None
        self.register_load_state_dict_post_hook(lambda net, _: setattr(net, "norm", None))

    def forward(self, x):
        if self.norm is None:
            self.norm = self.head.weight.detach().abs().sum()
        return super().forward(x) / self.norm


class _Renorm(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x) * (1 + (self.num_batches_tracked > 5000))


def reads_the_count(num_classes):
    net = Base(num_classes)
    net.bn = _Renorm(4)
    return net


def all_frozen(num_classes):
    return Base(num_classes).requires_grad_(False)


def frozen_body(num_classes):
    net = Base(num_classes)
    net.conv.requires_grad_(False), net.mix.requires_grad_(False)
    return net


class _Scales(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("size", torch.ones(()))
        self.register_buffer("seen", torch.tensor(0))

    def forward(self, x):
        if self.training:
            self.seen += 1
            self.size = 0.9 * self.size + 0.1 * x.detach().abs().mean()
        return x / self.size


class _Recomputed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


class _Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class _Stiff(nn.Sequential):
    def train(self, mode=True):
        return super().train(False)


def assemble(blocks, num_classes):
    """Each block is (convolution, BN, extra, wrapper), by the names of its traits."""
    common, layers = nn.BatchNorm2d(4), [nn.Conv2d(3, 4, 3, 2, 1)]
    for kind, bn, extra, wrapper in blocks:
        conv = nn.Conv2d(4, 4, 3, padding=1)
        CONVOLUTIONS[kind](conv)
        norm = common if bn == "shared" else NORMS[bn]()
        layers.append(WRAPPERS[wrapper](conv, norm, nn.Tanh(), EXTRAS[extra]()))
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64, num_classes)).double()


CONVOLUTIONS = {
    "plain": id,
    "frozen": lambda conv: conv.requires_grad_(False),
    "forward hook": lambda conv: conv.register_forward_hook(lambda _, __, y: y.sin()),
    "pre-hook": lambda conv: conv.register_forward_pre_hook(lambda _, x: x[0].flip(1)),
    "gradient hook": lambda conv: conv.weight.register_hook(torch.tril),
    "old weight norm": nn.utils.weight_norm,
    "weight norm": parametrizations.weight_norm,
    "spectral norm": parametrizations.spectral_norm,
}
NORMS = {
    "plain": lambda: nn.BatchNorm2d(4, momentum=0.3),
    "shared": None,
    "frozen": lambda: _Stiff(nn.BatchNorm2d(4)),
    "no affine": lambda: nn.BatchNorm2d(4, affine=False),
    "group": lambda: nn.GroupNorm(2, 4),
    "absent": nn.Identity,
}
EXTRAS = {"none": nn.Identity, "dropout": lambda: nn.Dropout(0.3), "buffers": _Scales}
WRAPPERS = {"plain": nn.Sequential, "residual": _Residual, "checkpointed": _Recomputed}
