"""Every fast path against the plain PyTorch that it stands in for."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import flat, run_rounds, scores_of, toy_data, toy_federation, toy_net
from torch import nn
from torch.nn.functional import conv2d, cross_entropy
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from fedrbn_ray.attacks.pgd import PGD
from fedrbn_ray.config.catalogue import METHODS
from fedrbn_ray.models.architectures import alexnet, digit_net, small
from fedrbn_ray.models.kernels.dft_conv import DftConv
from fedrbn_ray.models.kernels.image_conv import ImageConv, learning
from fedrbn_ray.models.kernels.layers import fixed_layers
from fedrbn_ray.models.kernels.wide_linear import add_product, product
from fedrbn_ray.models.network import Network
from fedrbn_ray.models.quirks import ModelQuirks

SIDES = st.integers(1, 13)


def leaves(*shapes):
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def assert_same_function(ours, plain, inputs):
    assert_close(ours, plain)
    upstream = torch.randn_like(plain)
    assert_close(*(torch.autograd.grad(y, inputs, upstream) for y in (ours, plain)))


@given(height=SIDES, width=SIDES, padding=st.integers(0, 3), batch=st.integers(1, 3))
def test_the_dft_is_the_convolution(height, width, padding, batch):
    kernel = 2 * padding + 1
    x, weight, bias = inputs = leaves((batch, 2, height, width), (3, 2, kernel, kernel), 3)
    ours = DftConv(weight, bias, height, width)(x)
    assert_same_function(ours, conv2d(x, weight, bias, padding=padding), inputs)


@given(
    height=SIDES, width=SIDES, kernel=st.integers(1, 7), stride=st.integers(1, 4), data=st.data()
)
def test_the_block_gradient_is_the_images_gradient(height, width, kernel, stride, data):
    padding = data.draw(st.integers(0, kernel - 1))
    size = (max(side, kernel - 2 * padding) for side in (height, width))
    x, weight, bias = leaves((2, 3, *size), (4, 3, kernel, kernel), 4)
    ours = ImageConv(weight.detach(), bias.detach(), stride, padding)(x)
    assert_same_function(ours, conv2d(x, weight, bias, stride, padding), x)
    both = (conv(x, weight, bias, stride, padding).relu_() for conv in (learning, conv2d))
    assert_same_function(*both, (x, weight, bias))


def test_a_penalty_on_the_images_gradient_reaches_the_first_layer():
    x, weight, bias = leaves((2, 3, 9, 9), (4, 3, 4, 4), 4)

    def penalty(conv):
        loss = conv(x, weight, bias, 2, 1).tanh().sum()
        return torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()

    assert_same_function(penalty(learning), penalty(conv2d), (x, weight, bias))


@pytest.mark.parametrize("method", METHODS)
def test_whole_rounds_of_every_method(method, every_fast_path):
    servers = [
        toy_federation(method=method, fast=fast, clip_norm=0.2, prox_mu=0.5, image_size=8)
        for fast in (True, False)
    ]
    ours, plain = (run_rounds(server, 3) for server in servers)
    assert_close(flat(ours), flat(plain), rtol=0, atol=1e-9)
    assert scores_of(servers[0], ours, "test") == scores_of(servers[1], plain, "test")


def calibration_step(f, x, y):
    clean = cross_entropy(f(x, "clean", "train"), y)
    cross_entropy(f(x, "adv", "frozen"), y).backward()
    f.clip_gradient(0.1)
    clean.backward()
    f.descend(0.5)


def image_gradient(f, x, y):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(cross_entropy(f.fixed("adv")(x), y), x)[0]


@pytest.mark.parametrize(
    ("factory", "size", "batch"), [(small, 28, 16), (digit_net, 28, 16), (alexnet, 127, 6)]
)
def test_the_shipped_models(factory, size, batch):
    torch.manual_seed(0)
    module, x, y = factory(10, size), torch.rand(batch, 3, size, size), torch.arange(batch) % 10
    ours, plain = (
        Network(copy.deepcopy(module), True, ModelQuirks(plain=not fast)) for fast in (True, False)
    )
    logits = [f.fixed("adv")(x) for f in (ours, plain)]
    assert (logits[0] - logits[1]).norm() < 1e-5 * logits[1].norm()

    # In float32, rounding tips a few ReLUs and maxima over, and gradients jump.
    ours, plain = (
        Network(copy.deepcopy(module).double(), True, quirks=ModelQuirks(plain=not on))
        for on in (True, False)
    )
    assert_close(*(image_gradient(f, x.double(), y) for f in (ours, plain)), rtol=0, atol=1e-14)
    for f in (ours, plain):
        calibration_step(f, x.double(), y)
    for tensor, expected in zip(ours.tensors().values(), plain.tensors().values(), strict=True):
        assert (tensor - expected).abs().max() < 1e-10


def test_the_attack_is_as_strong_in_float32():
    torch.manual_seed(0)
    module, x, y = digit_net(10, 28), torch.rand(16, 3, 28, 28), torch.arange(16) % 10
    x[:, :, :8] = 0  # As behind a digit, where the pooled values tie.
    ours, plain = (
        Network(copy.deepcopy(module), True, ModelQuirks(plain=not fast)) for fast in (True, False)
    )
    signs = [image_gradient(f, x, y)[:, :, 8:].sign() for f in (ours, plain)]
    assert (signs[0] == signs[1]).float().mean() > 0.99
    attacked = [PGD(8 / 255, 7, None)(f.fixed("adv"), x, y) for f in (ours, plain)]
    before, *after = (cross_entropy(plain.fixed("adv")(z), y).item() for z in (x, *attacked))
    assert after[0] - before == pytest.approx(after[1] - before, rel=0.01)


@pytest.mark.parametrize("intel", [False, True])
@pytest.mark.parametrize("batch", [1, 15, 32, 49])
def test_the_streamed_product_in_float32(batch, intel, monkeypatch):
    monkeypatch.setattr("fedrbn_ray.models.kernels.wide_linear._INTEL", intel)
    x, weight = (leaf.detach().float() for leaf in leaves((70, batch), (33, 70)))
    x = x.T.requires_grad_()  # Not contiguous.
    assert_same_function(product(x, weight), x @ weight.T, x)


@pytest.mark.parametrize("rows", [1, 32, 47, 64, 65])
def test_the_update_in_slabs(rows):
    weight, delta, x = (leaf.detach() for leaf in leaves((5, 7), (rows, 5), (rows, 7)))
    expected = weight - 0.3 * delta.T @ x
    add_product(weight, delta, x, -0.3)
    assert_close(weight, expected)


def test_the_digit_network_takes_the_fast_paths():
    x, y, counts = torch.rand(32, 3, 28, 28), torch.arange(32) % 10, []
    for fast in (True, False):
        f = Network(digit_net(10, 28).double(), True, ModelQuirks(plain=not fast))
        with FlopCounterMode(display=False) as counter:
            cross_entropy(f(x.double(), "clean", "train"), y).backward()
        counts.append(counter.get_total_flops())
        assert (f._module.fc1.weight.grad is None) == fast
    assert counts[0] < counts[1] / 2


def test_bn_is_folded_into_the_convolutions():
    module = small(10, 28).eval()
    assert len(fixed_layers(module, cpu_kernels=False)) == len(module) - 3


@pytest.fixture
def pair(every_fast_path):
    """The same network, with and without fast paths. One of its layers is used twice."""
    torch.manual_seed(0)
    module = nn.Sequential(toy_net(), *[nn.Linear(3, 3).double(), nn.Tanh()] * 2)
    return [
        Network(copy.deepcopy(module), True, ModelQuirks(plain=not fast)) for fast in (True, False)
    ]


X, Y = torch.tensor(toy_data()[0].images[:6]), torch.arange(6) % 3


@pytest.mark.parametrize("moment", range(3))
def test_whoever_asks_for_the_parameters_finds_whole_gradients(pair, moment):
    gradients = []
    for f in pair:
        parameters = [*f.parameters.values()] if moment == 0 else None
        loss = cross_entropy(f(X, "clean", "train"), Y)
        parameters = [*f.parameters.values()] if moment == 1 else parameters
        loss.backward(retain_graph=True)
        loss.backward()
        gradients.append([p.grad for p in parameters or f.module.parameters()])
    assert_close(*gradients)


def test_a_gradient_for_the_image_alone_moves_no_weight(pair):
    f, x = pair[0], X.clone().requires_grad_()
    before = f.read(f.tensors())
    for model in (partial(f, bn="adv", mode="eval"), f.fixed("adv")):
        assert torch.autograd.grad(model(x).sum(), x)[0].any()
    f.descend(1)
    np.testing.assert_equal(f.read(f.tensors()), before)


def test_frozen_weights_stay_and_shared_ones_count_once_in_the_norm(every_fast_path):
    class Squared(nn.Linear):
        def forward(self, x):
            return super().forward(x).square()

    torch.manual_seed(0)
    module = nn.Sequential(toy_net(), nn.Linear(3, 3), Squared(3, 3), nn.Linear(3, 3)).double()
    module[2].weight = module[1].weight
    module[0].fc1.weight.requires_grad_(False)
    ours, plain = (
        Network(copy.deepcopy(module), True, ModelQuirks(plain=not fast)) for fast in (True, False)
    )
    for f in (ours, plain):
        calibration_step(f, X, Y)
    assert_close(ours.tensors(), plain.tensors())
    assert torch.equal(ours.tensors()["0.fc1.weight"], module[0].fc1.weight)
