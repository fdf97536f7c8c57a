"""No model gains RA by the scale of its logits, by hiding its gradient, or by noise."""

from functools import partial

import numpy as np
import pyautoattack
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from fedrbn_ray import api
from fedrbn_ray.attacks.objectives import CrossEntropy, Divergence, input_gradient
from fedrbn_ray.attacks.pgd import PGD
from fedrbn_ray.config.attack import Attack
from fedrbn_ray.config.evaluation import pgd
from fedrbn_ray.federated.scoring import Scorer

EPSILON = 0.01
SHORT = Attack("pgd", EPSILON, 7, 1.25 * EPSILON / 7)


def linear(classes=10):
    """Its true RA is known, since the best attack on each class is one step."""
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(classes, 192, generator=generator)
    x = 0.25 + torch.rand(300, 3, 8, 8, generator=generator) / 2

    def f(images):
        return (images.flatten(1) - 0.5) @ weight.T

    y = f(x).argmax(1)
    reach = EPSILON * (weight[y, None] - weight).abs().sum(2)
    return f, x, y, (f(x).gather(1, y[:, None]) - f(x) >= reach).all(1).numpy()


def scored(f, x, y, attack=SHORT, source=None):
    def batches(rows):
        return iter([(x[rows], y[rows])] if len(rows) else [])

    scorer, start = Scorer(f, source or f, batches, 0, True), torch.Generator().manual_seed(0)
    outcome = scorer.outcome(np.arange(len(y)), attack, start, False)
    return scorer.with_worst_case(outcome, attack)


@pytest.mark.parametrize("scale", [10, 30, 1000])
@pytest.mark.parametrize("attack", [PGD(EPSILON, 7, None), PGD(0.12, 20, None, 0.02, "l2")])
def test_confidence_does_not_weaken_an_attack(attack, scale):
    f, x, y, _ = linear()

    def ra(model):
        return (f(attack(model, x, y)).argmax(1) == y).float().mean()

    assert ra(lambda z: scale * f(z)) <= ra(f) + 0.01 < 0.6


def test_nor_a_transferred_one_or_that_of_trades():
    f, x, y, robust = linear()
    assert scored(f, x, y, source=lambda z: 1000 * f(z)).attacked.mean() < robust.mean() + 0.1
    moved = x + EPSILON * torch.ones_like(x)
    gradient = input_gradient(lambda z: 1000 * f(z), moved, y, Divergence(1000 * f(x)))
    assert gradient.flatten(1).any(1).all()


@pytest.mark.parametrize("kind", ["cross-entropy", "divergence"])
def test_the_steps_are_those_of_exact_arithmetic(kind):
    generator = torch.Generator().manual_seed(0)
    clean, logits = 6 * torch.randn(2, 500, 4, generator=generator, dtype=torch.float64)
    logits = clean + logits / 6
    objective = CrossEntropy(clean.argmax(1)) if kind == "cross-entropy" else Divergence(clean, 1)
    (exact,) = torch.autograd.grad(objective(logits.requires_grad_()), logits)
    ours, size = objective.direction(logits.detach()), partial(torch.norm, dim=1, keepdim=True)
    assert_close(ours / size(ours), exact / size(exact), atol=1e-4, rtol=0)
    assert (size(ours) > 10 * size(exact)).any()


@pytest.mark.parametrize("classes", [2, 5])
@pytest.mark.parametrize("scale", [1e-4, 1, 1000])
def test_worst_ra_is_the_true_one_at_any_scale(classes, scale):
    f, x, y, robust = linear(classes)
    outcome = scored(lambda z: scale * f(z), x, y)
    assert (outcome.worst == robust).all() and 0.1 < robust.mean() < outcome.attacked.mean()


def test_an_image_without_a_gradient_is_not_robust():
    f, x, y, robust = linear()
    hides = y % 2 == 0

    def model(z):
        return f(z).where((f(z).argmax(1) % 2).bool()[:, None], f(z).detach())

    outcome = scored(model, x, y)
    assert not outcome.attacked[hides].any() and (outcome.worst >= robust)[~hides].all()
    assert "hid its gradient" in "".join(outcome.notes)


def test_nor_is_one_whose_gradient_takes_a_side_path():
    f, x, y, _ = linear()
    outcome = scored(
        lambda z: f((255 * z).round() / 255) + z.mean((1, 2, 3))[:, None] * f(x[:1]), x, y
    )
    assert outcome.clean.any() and not outcome.attacked.any()
    through = scored(lambda z: f(z + ((255 * z).round() / 255 - z).detach()), x, y)
    assert through.worst.any() and not through.notes


class Quantises(nn.Module):
    def forward(self, x):
        return x if self.training else (x * 127.5).round() / 127.5


def quantised(num_classes):
    return nn.Sequential(Quantises(), nn.Flatten(), nn.Linear(192, num_classes))


def test_a_model_with_no_gradient_is_refused_before_training(digits, tmp_path):
    with pytest.raises(ValueError, match="has no gradient at the images"):
        api.train(digits, model=quantised, method="fatavg", image_size=8, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_random_model_is_attacked_through_the_mean_of_its_noise():
    f, x, y, _ = linear()
    noise = torch.Generator().manual_seed(1)

    def noisy(z):  # Only its gradient is noisy to speak of, so its true RA is that of `f`.
        jitter = 4 * torch.randn(10, 192, generator=noise)
        return f(z) + (z - z.detach()).flatten(1) @ jitter.T + 1e-5 * jitter[:, 0]

    single = (f(PGD(EPSILON, 7, None)(noisy, x, y)).argmax(1) == y).float().mean()
    outcome = scored(noisy, x, y)
    assert outcome.attacked.mean() < single - 0.1 and "20 draws" in "".join(outcome.notes)


@pytest.mark.parametrize(("noise", "version"), [(0, "standard"), (0.1, "rand")])
def test_autoattack_has_its_version_for_random_models(noise, version, monkeypatch):
    f, x, y, _ = linear()
    ran = []

    def run(attack, images, *_, **__):
        ran.append(attack.version)
        return images, y[:2]

    monkeypatch.setattr(pyautoattack.AutoAttack, "run_standard_evaluation", run)
    scored(lambda z: f(z + noise * torch.randn_like(z)), x[:2], y[:2], Attack("autoattack", 0.01))
    assert ran == [version]


@pytest.mark.parametrize("name", ["pgd", "cw"])
def test_restarts_leave_a_fooled_image_alone_and_lose_nothing(name):
    f, x, y, robust = linear(2)  # With two classes, PGD finds all that there is to find.
    attack, steps = pgd(EPSILON, 100, 3, name), []

    def counted(images):
        steps[-1] += len(images) * images.requires_grad
        return f(images)

    for model in (counted, f):  # The second is a transfer, whose source's verdict settles nothing.
        steps.append(0)
        assert scored(model, x, y, attack, counted).attacked.tolist() == robust.tolist()
    fooled = len(y) - robust.sum()
    assert fooled > 30 and 30 * fooled < steps[1] - steps[0] < 100 * fooled
