import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import make_settings, scoring
from torch.testing import assert_close

from fedrbn_ray.attacks.pgd import PGD
from fedrbn_ray.federated.spec import TrialSpec


def attack_images(images, **values):
    spec = TrialSpec.of(make_settings(image_size=8, **values), 10)
    f = spec.network()
    x = spec.inputs(images, f)
    y = torch.arange(len(x)) % 10
    return f, x, scoring(spec, "test", 0, 0)(f.fixed("adv"), x, y)


@given(
    epsilon=st.just(8 / 255) | st.floats(0, 0.99),
    steps=st.integers(1, 10),
    seed=st.integers(0, 1000),
    levels=st.lists(st.sampled_from([0, 1, 254, 255]) | st.integers(0, 255), min_size=1),
)
def test_no_pixel_moves_by_more_than_epsilon_or_leaves_the_unit_range(epsilon, steps, seed, levels):
    images = torch.tensor(np.random.default_rng(seed).choice(levels, (4, 3, 8, 8))).byte()
    _, x, attacked = attack_images(images, epsilon=epsilon, attack_steps=steps, seed=seed)
    assert torch.equal(x, images / 255)
    rounding = 2**-24  # Of x ± ε to float32.
    assert (attacked.double() - x.double()).abs().max() <= epsilon + rounding
    assert attacked.min() >= 0 and attacked.max() <= 1


def test_the_steps_on_a_linear_model():
    w = torch.tensor([1.0, -2.0, 3.0, -1.0, 0.0])
    x = torch.tensor([[0.5, 0.5, 0.99, 0.01, 0.5]])
    seen = []

    def f(images):
        seen.append(images[0, 0].item())
        return torch.stack([-(images @ w), images @ w], dim=1)

    attacked = PGD(0.07, 7, random_start=None)(f, x, torch.tensor([0]))
    assert seen == pytest.approx([0.5, 0.5125, 0.525, 0.5375, 0.55, 0.5625, 0.57])
    assert_close(attacked, torch.tensor([[0.57, 0.43, 1.0, 0.0, 0.5]]))


def test_the_random_start_is_uniform_and_keyed():
    spec = TrialSpec.of(make_settings(epsilon=0.1), 10)
    x = torch.full((1, 20_000), 0.5)

    def start(*key):  # A flat model leaves the start where it is.
        return scoring(spec, *key)(lambda z: 0 * z[:, :2], x, torch.tensor([0])) - x

    noise = start("test", 1, 2)
    quantiles = noise.quantile(torch.linspace(0, 1, 5))
    assert_close(quantiles, torch.linspace(-0.1, 0.1, 5), atol=0.003, rtol=0)
    assert torch.equal(noise, start("test", 1, 2))
    for key in [("val", 1, 2), ("test", 2, 2), ("test", 1, 3)]:
        assert not torch.equal(noise, start(*key))


def test_the_released_threat_model_has_the_same_network_but_lifts_dark_pixels():
    images = torch.arange(192).reshape(1, 3, 8, 8).byte()
    pixel_f, pixel_x, _ = attack_images(images)
    f, x, attacked = attack_images(images, threat_model="released")
    assert_close(x, images / 127.5 - 1)
    assert_close(f(x, "adv", "eval"), pixel_f(pixel_x, "adv", "eval"))
    assert (attacked[images < 120] == 0).all()  # Mid-grey.
