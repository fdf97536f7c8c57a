"""One mini-batch of each kind of user, against the formula on two ordinary networks."""

import copy

import pytest
import torch
from support import make_settings, make_step, toy_net
from torch.nn.functional import cross_entropy
from torch.nn.utils import parameters_to_vector
from torch.testing import assert_close

from fedrbn_ray.attacks.pgd import PGD
from fedrbn_ray.federated.algorithm import backward
from fedrbn_ray.methods.registry import make_method
from fedrbn_ray.models.network import Network

ATTACK = PGD(0.1, 3, random_start=None)


class Case:
    def __init__(self, **values):
        torch.manual_seed(0)
        self.method = make_method(make_settings(image_size=8, **values))
        module = toy_net()
        self.clean = copy.deepcopy(module)
        self.adv = copy.deepcopy(module) if self.method.dual_bn else self.clean
        self.f = Network(module, self.method.dual_bn)
        earlier = 3 * torch.rand(6, 3, 8, 8).double()  # So that BN_a differs from BN_c.
        self.f(earlier, "adv", "train")
        self.adv(earlier)
        self.x, self.y = torch.rand(6, 3, 8, 8).double(), torch.arange(6) % 3
        self.received = {
            name: t.detach() + torch.randn_like(t) for name, t in self.f.tensors().items()
        }
        self.kept = {}

    def backward(self, at, calibrate=True):
        step = make_step(self.f, self.x, self.y, ATTACK, at, calibrate, self.received, self.kept)
        backward(self.method, step)
        self.method.before_step(step)
        return step._losses

    def gradient(self, network, x):
        loss = cross_entropy(network(x), self.y)
        return parameters_to_vector(torch.autograd.grad(loss, list(network.parameters())))

    def check(self, gradient):
        assert_close(parameters_to_vector(p.grad for p in self.f.parameters.values()), gradient)
        assert_close(self.f(self.x, "clean", "eval"), self.clean.eval()(self.x))
        assert_close(self.f(self.x, "adv", "eval"), self.adv.eval()(self.x))


@pytest.mark.parametrize("method", ["fedrbn", "fatbn", "fatavg", "fatavg-dbn"])
def test_an_at_user_averages_the_clean_and_the_adversarial_loss(method):
    case = Case(method=method)
    case.backward(at=True)
    clean = case.gradient(case.clean, case.x)
    attacked = ATTACK(case.adv.eval(), case.x, case.y)
    case.check((clean + case.gradient(case.adv.train(), attacked)) / 2)


@pytest.mark.parametrize("lambda_", [0.25, 1])
@pytest.mark.parametrize(("clip_norm", "bites"), [(10, False), (0.01, True)])
def test_an_st_user_calibrates_on_frozen_statistics(lambda_, clip_norm, bites):
    case = Case(lambda_=lambda_, clip_norm=clip_norm)
    case.backward(at=False)
    calibration = lambda_ * case.gradient(case.adv.eval(), case.x)
    assert (calibration.norm() > clip_norm) == bites
    if bites:
        calibration *= clip_norm / calibration.norm()
    case.check(calibration + (1 - lambda_) * case.gradient(case.clean, case.x))


@pytest.mark.parametrize(
    ("values", "calibrate"),
    [
        ({"lambda_": 0}, True),
        ({"lambda_": 1}, False),
        ({"method": "fatbn"}, True),
        ({"method": "fatavg"}, True),
        ({"method": "fatavg-dbn"}, True),
        ({"method": "fedrob"}, True),
    ],
)
def test_any_other_st_user_has_the_clean_loss_alone(values, calibrate):
    case = Case(**values)
    assert list(case.backward(False, calibrate)) == ["clean"]
    case.check(case.gradient(case.clean, case.x))


@pytest.mark.parametrize("role", ["at", "st"])
def test_fatprox_adds_half_mu_times_the_squared_distance(role):
    plain, case = Case(method="fatavg"), Case(method="fatprox", prox_mu=0.3)
    for each in (plain, case):
        each.backward(role == "at")
    named = plain.f.module.named_parameters()
    (0.3 / 2 * sum((p - plain.received[name]).square().sum() for name, p in named)).backward()
    assert_close(
        [p.grad for p in case.f.parameters.values()], [p.grad for p in plain.f.parameters.values()]
    )


def test_fedrob_ascends_twice_on_its_kept_shift_and_descends_on_the_shifted_images_alone():
    case, c, identity = Case(method="fedrob", fedrob_penalty=4), 4, torch.eye(192).double()
    matrix, delta = identity, torch.zeros(192).double()

    def shifted():
        return (case.x.flatten(1) @ matrix.T + delta).view(case.x.shape)

    for _ in range(2):  # The second batch starts from the first one's shift.
        for _ in range(2):
            matrix, delta = (t.detach().requires_grad_() for t in (matrix, delta))
            loss = cross_entropy(case.adv.eval()(shifted()), case.y, reduction="sum")
            penalty = c * ((matrix - identity).square().sum() + delta.square().sum())
            ascent = torch.autograd.grad(loss - penalty, (matrix, delta))
            matrix, delta = matrix + ascent[0] / (2 * c), delta + ascent[1] / (2 * c)
        case.f.module.zero_grad()
        assert list(case.backward(at=True)) == ["adv"]
        assert_close([case.kept["offset"] + identity, case.kept["delta"]], [matrix, delta])
        assert (shifted() - case.x).abs().max() > 0.01
        case.check(case.gradient(case.adv.train(), shifted().detach()))
        case.x = case.x.flip(0) ** 2
