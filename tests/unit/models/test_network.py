"""Dual BN, conversion and folding, against PyTorch's own BatchNorm."""

import copy
from types import MethodType

import pytest
import torch
import torchvision
from support import same, toy_net
from torch import nn
from torch.testing import assert_close

from fedrbn_ray.models.architectures import digit_net, small
from fedrbn_ray.models.dual_bn import give_moving_averages
from fedrbn_ray.models.network import Network
from fedrbn_ray.utils.errors import InputError


class FusedActivation(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).tanh()


def around(*layers, conv=None):
    return nn.Sequential(conv or nn.Conv2d(3, 4, 3), *layers, nn.Flatten())


def hooked():
    conv = nn.Conv2d(3, 4, 3)
    conv.register_forward_hook(lambda module, inputs, output: output.square())
    return around(nn.BatchNorm2d(4), conv=conv)


def replaced_forward():
    conv = nn.Conv2d(3, 4, 3)
    conv.forward = MethodType(lambda self, x: nn.Conv2d.forward(self, x).square(), conv)
    return around(nn.BatchNorm2d(4), conv=conv)


ARCHITECTURES = {
    "digit-net": lambda: digit_net(10, 32),
    "nested": lambda: around(nn.Sequential(nn.BatchNorm2d(4), nn.ReLU()), nn.MaxPool2d(3, 2, 1)),
    "replaced forward": replaced_forward,
    "same": lambda: around(nn.BatchNorm2d(4), conv=nn.Conv2d(3, 4, (3, 5), padding="same")),
    "small": lambda: small(10, 32),
    "resnet18": lambda: torchvision.models.resnet18(num_classes=3),
    "subclass": lambda: around(FusedActivation(4)),
    "used twice": lambda: around(*[nn.BatchNorm2d(4), nn.ReLU()] * 2),
    "no affine": lambda: around(nn.BatchNorm2d(4, affine=False, eps=0.1, momentum=0.3)),
    "3d": lambda: around(nn.Unflatten(1, (2, 2)), nn.BatchNorm3d(2)),
    "sync": lambda: around(nn.SyncBatchNorm(4)),
    "hooked": hooked,
    "reflected": lambda: around(
        nn.BatchNorm2d(4), conv=nn.Conv2d(3, 4, 3, padding=1, padding_mode="reflect")
    ),
    "grouped": lambda: around(
        nn.BatchNorm2d(6), conv=nn.Conv2d(3, 6, 3, 2, 1, dilation=2, groups=3, bias=False)
    ),
}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_converted_network_is_two_plain_ones_that_share_their_weights(name):
    torch.manual_seed(0)
    module = ARCHITECTURES[name]().double()
    plain = {"clean": copy.deepcopy(module), "adv": copy.deepcopy(module)}
    f = Network(module, dual_bn=True)
    for scale, bn in enumerate(["clean", "adv", "adv", "clean"], 1):
        x = scale * torch.rand(4, 3, 32, 32).double()
        assert_close(f(x, bn, "train"), plain[bn](x))
    for bn, reference in plain.items():
        expected = reference.eval()(x)
        assert_close(f(x, bn, "eval"), expected)
        assert_close(f(x, bn, "frozen"), expected)
        assert_close(f.fixed(bn)(x), expected)
    assert not torch.allclose(f(x, "clean", "eval"), f(x, "adv", "eval"))


def test_running_statistics_follow_the_momentum_rule():
    f = Network(nn.Sequential(nn.BatchNorm1d(1)), dual_bn=True)
    f(torch.tensor([[1.0], [5.0]]), "adv", "train")  # Mean 3, unbiased variance 8.
    state = {name: tensor.item() for name, tensor in f.tensors().items()}
    assert state == pytest.approx(
        {"0.weight": 1, "0.bias": 0, "0.clean_mean": 0, "0.clean_var": 1}
        | {"0.adv_mean": 0.3, "0.adv_var": 1.7}
    )


@pytest.mark.parametrize("options", [{"track_running_stats": False}, {"momentum": None}])
def test_layers_without_a_moving_average_get_one_for_dual_bn(options):
    give_moving_averages(module := nn.Sequential(nn.BatchNorm1d(1, **options)))
    f = Network(module, dual_bn=True)
    f(torch.tensor([[1.0], [5.0]]), "clean", "train")
    assert f.tensors()["0.clean_mean"].item() == pytest.approx(0.3)


def test_without_dual_bn_both_names_mean_the_same_statistics():
    f = Network(toy_net(), dual_bn=False)
    x = torch.rand(4, 3, 8, 8).double()
    f(x, "adv", "train")
    assert f.tensors()["bn1.clean_mean"].any()
    assert torch.equal(f(x, "adv", "eval"), f(x, "clean", "eval"))
    assert not any("adv" in name for name in f.tensors())


def test_bn_is_found_by_type_and_not_by_name():
    module = nn.ModuleDict({"bn": nn.Linear(2, 2), "b": nn.BatchNorm1d(2)})
    assert {name.split(".")[0] for name in Network(module, dual_bn=True).bn_tensors()} == {"b"}


def test_frozen_mode_keeps_dropout_and_moves_no_statistic():
    f = Network(nn.Sequential(nn.BatchNorm1d(50), nn.Dropout()), dual_bn=True)
    before, x = f.read(f.tensors()), torch.ones(4, 50)
    assert not f(x, "adv", "frozen").all()
    assert f(x, "adv", "eval").all()
    assert same(f.read(f.tensors()), before)


def test_the_small_model_takes_any_size_from_8():
    for size in range(8, 41):
        assert small(7, size).eval()(torch.zeros(1, 3, size, size)).shape == (1, 7)
    with pytest.raises(InputError, match="needs 8 or more"):
        small(7, 7)
