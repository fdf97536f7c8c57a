import numpy as np
import pytest
from support import make_settings, run_rounds, toy_data, toy_server
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from fedrbn_ray._data.users import User
from fedrbn_ray._federation.cost import forward_macs, round_cost
from fedrbn_ray._federation.recipe import Recipe
from fedrbn_ray._methods.base import make_method


def cost(at_users, forward=1, **values):
    rows = np.arange(111)
    users = [User(k, "d", k < at_users, rows, rows, rows) for k in range(50)]
    return round_cost(make_method(make_settings(**values)), users, forward)


def test_the_forward_macs_of_the_small_model():
    f = Recipe.of(make_settings(), 10).network()
    convolutions = 13**2 * 16 * 3 * 16 + 6**2 * 32 * 16 * 9 + 3**2 * 64 * 32 * 9
    assert forward_macs(f, 28) == convolutions + 576 * 128 + 128 * 10


@pytest.mark.parametrize(
    ("at_users", "values", "tera_macs"),
    [
        (50, {}, 7.4),
        (10, {"lambda_": 0}, 2.2),
        (10, {"lambda_": 0.5}, 2.9),
        (10, {"lambda_": 1}, 2.5),
        (10, {"method": "fatbn"}, 2.2),
    ],
)
def test_paper_macs_gives_the_digits_costs_of_hong_et_al(at_users, values, tera_macs):
    paper_macs = cost(at_users, 47_767_552, **values).paper_macs
    assert paper_macs / 1e12 == pytest.approx(tera_macs, abs=0.1)


def test_macs_counts_real_images_and_paper_macs_full_batches():
    assert cost(10)[:2] == (111 * (10 * 20 + 40 * 6), 128 * (10 * 24 + 40 * 6))
    assert cost(50, attack_steps=2)[:2] == (111 * 50 * 10, 128 * 50 * 9)
    assert cost(10, users_per_round=5).macs == cost(10).macs / 10
    assert cost(0).macs == 111 * 50 * 3  # With no source, λ counts as 0.


@pytest.mark.parametrize("lambda_", [0, 0.5, 1])
def test_macs_agrees_with_the_flop_counter_on_a_real_round(lambda_):
    def architecture():  # The first layer's input gradient is never needed, so it is kept tiny.
        wide = [nn.Conv2d(1, 64, 1), nn.BatchNorm2d(64), nn.Conv2d(64, 64, 3, padding=1)]
        return nn.Sequential(nn.Conv2d(3, 1, 1), *wide, nn.Flatten(), nn.Linear(4096, 3))

    server = toy_server(toy_data(at=(0,)), architecture, lambda_=lambda_, attack_steps=7)
    state = run_rounds(server, 1)
    with FlopCounterMode(display=False) as counter:
        server.run_round(state)
    forward = forward_macs(server.recipe.network(), 8)
    expected = round_cost(server.recipe.method, server.users, forward).macs
    assert counter.get_total_flops() / 2 == pytest.approx(expected, rel=1e-3)
