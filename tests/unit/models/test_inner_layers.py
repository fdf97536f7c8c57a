"""Fast paths inside a module that is no `nn.Sequential`."""

from dataclasses import replace

import pytest
import torch
from odd_models import Base, Checkpointed
from support import make_settings
from torch import nn
from torch.nn.functional import cross_entropy
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from fedrbn_ray.attacks.objectives import input_gradient
from fedrbn_ray.federated.model_checks import model_facts
from fedrbn_ray.federated.spec import TrialSpec
from fedrbn_ray.models.kernels.inner_layers import traced_layers
from fedrbn_ray.models.quirks import ModelQuirks
from fedrbn_ray.utils.errors import InputError


class Skips(Base):
    def body(self, x):
        y = self.conv(x)
        return self.mix((self.bn(y) + y).flatten(1))


class Twice(Base):
    def body(self, x):
        return super().body(x) + super().body(x.flip(3))


class Branches(Base):
    def body(self, x):
        return super().body(x if x.min() < 0 else -x)


class Views(Base):
    """It counts on the layout."""

    def body(self, x):
        return self.mix(self.bn(self.conv(x)).view(x.size(0), -1))


class Wide(Base):
    """Enough for a DFT."""

    def __init__(self, num_classes):
        super().__init__(num_classes)
        self.first, self.wide = nn.Conv2d(3, 64, 1), nn.Conv2d(64, 64, 5, padding=2)
        self.mix = nn.Linear(64 * 64, 6)

    def forward(self, x, features=False):
        y = self.wide(self.first(self.bn(self.conv(x))[:, :3].repeat(1, 1, 2, 2)))
        return y if features else self.head(self.mix(y.flatten(1)))


class Switches(Base):
    skip = False

    def body(self, x):
        y = self.conv(x)
        return self.mix((y if self.skip else self.bn(y)).flatten(1))


class ClampsItsKernels(Base):
    def body(self, x):
        self.conv.weight.data.clamp_(-9, 9)  # No check on new weights would see it.
        return super().body(x)


class SkipsLater(Base):
    def __init__(self, num_classes):
        super().__init__(num_classes)
        self.register_buffer("late", torch.tensor(False))

    def body(self, x):
        y = self.conv(x)
        return self.mix((self.bn(y) + y if self.late else self.bn(y)).flatten(1))


class ScalesItsKernels(Base):
    def body(self, x):
        (weight := self.conv._parameters["weight"]).data.mul_(2)  # Unseen by a trace.
        y = super().body(x)
        weight.data.div_(2)
        return y


def checked(model, side=8):
    name = model if isinstance(model, str) else f"{model.__module__}:{model.__name__}"
    spec = TrialSpec.of(make_settings(model=name, image_size=side), 3)
    return replace(spec, quirks=model_facts(spec).quirks)


def networks(spec):
    """With and without fast paths, in float64, and with statistics that are worth folding."""
    build = spec.architecture
    spec = replace(spec, architecture=lambda: build().double())
    pair = spec.network(), replace(spec, quirks=spec.quirks._replace(plain=True)).network()
    for f in pair:
        torch.manual_seed(0)
        for name in sorted(f.bn_tensors()):
            f.tensors()[name].uniform_(0.5, 1.5)
    return pair


def attack_step(f, images, side):
    x = torch.rand(images, 3, side, side, generator=torch.Generator().manual_seed(0)).double()
    with FlopCounterMode(display=False) as counter:
        logits = f.fixed("adv")(x)
    return logits, input_gradient(f.fixed("adv"), x, torch.arange(images) % 3), counter


@pytest.mark.parametrize(
    ("model", "layers"),
    [
        (Base, [("conv", "bn")]),
        (Wide, [("conv", "bn"), ("first", ""), ("wide", "")]),
        *((model, [("conv", "")]) for model in (Skips, Twice)),
        *((model, []) for model in (Branches, ClampsItsKernels, SkipsLater)),
    ],
)
def test_only_a_bn_that_alone_reads_an_untouched_convolution_is_folded(model, layers):
    assert list(traced_layers(model(3))) == layers


@pytest.mark.parametrize("model", [Base, Wide, Skips, Twice, Checkpointed])
def test_an_attack_sees_the_plain_model(model):
    spec = checked(model)
    assert spec.quirks.inner_layers
    assert_close(*(attack_step(f, 32, 8)[:2] for f in networks(spec)))


def test_a_resnet_keeps_its_gradient_and_its_layout():
    ours, plain = (attack_step(f, 12, 16) for f in networks(checked("cifar-resnet18", 16)))
    assert_close(ours[:2], plain[:2])
    assert ours[1].stride() == plain[1].stride()


def test_training_after_an_attack_finds_the_layers_as_they_were():
    pair, x, y = networks(checked(Base)), torch.rand(4, 3, 8, 8).double(), torch.arange(4) % 3
    for f in pair:
        input_gradient(f.fixed("adv"), x, y)
        teacher = f.snapshot("adv")
        cross_entropy(f(x, "adv") + teacher(x), y).backward()
        f.descend(0.5)
    assert_close(*(f.tensors() for f in pair))


@pytest.mark.parametrize("model", [Base, "small"])
def test_a_fixed_network_that_is_kept_follows_the_training(model):
    (f, plain), x = networks(checked(model)), torch.rand(4, 3, 8, 8).double()
    kept = f.fixed("adv")
    for change in (lambda g: g(x, "adv").square().sum().backward(), lambda g: g.descend(0.1)):
        kept(x)
        change(f), change(plain)
        assert_close(kept(x), plain.fixed("adv")(x))


def test_a_kept_network_follows_parameters_that_a_method_changes_itself():
    pair, x = networks(checked(Base)), torch.rand(4, 3, 8, 8).double()
    logits = []
    for f in pair:
        weight, kept = f.parameters["conv.weight"], f.fixed("adv")
        kept(x)
        weight.data.neg_()
        logits.append(kept(x))
    assert_close(*logits)


def test_a_models_own_autocast_gets_no_dft():
    f = checked("digit-net", 28).network().fixed("adv")
    for autocast in (False, True):
        with torch.autocast("cpu", enabled=autocast), FlopCounterMode(display=False) as counter:
            f(torch.rand(32, 3, 28, 28))
        assert (torch.ops.aten.bmm in counter.get_flop_counts()["Global"]) != autocast


@pytest.mark.parametrize("model", [ScalesItsKernels, Views])
def test_a_model_that_meddles_with_its_layers_keeps_them(model):
    assert checked(model).quirks == ModelQuirks()


def test_a_branch_that_the_trace_missed_is_an_error_and_no_wrong_score(monkeypatch):
    f = checked(Switches).network()
    monkeypatch.setattr(Switches, "skip", True)
    with pytest.raises(InputError, match="output of conv through its BN in only some passes"):
        f.fixed("adv")(torch.rand(2, 3, 8, 8))


def test_a_stored_trial_whose_model_was_not_checked_for_them_gets_none():
    assert not ModelQuirks.stored({"handling": {"plain": False}}).inner_layers
