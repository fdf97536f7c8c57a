import numpy as np
import pytest
import torch
from support import (
    ROOT,
    SHARED,
    make_settings,
    make_step,
    make_trials,
    needs_shared,
    run_rounds,
    toy_data,
    toy_federation,
)
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from fedrbn_ray.attacks.pgd import PGD
from fedrbn_ray.config.catalogue import DOMAINS, MODELS
from fedrbn_ray.config.request import resolve
from fedrbn_ray.config.spaces import load_space
from fedrbn_ray.datasets.dataset import Domain
from fedrbn_ray.datasets.users import User
from fedrbn_ray.federated.algorithm import backward
from fedrbn_ray.federated.cost import round_cost
from fedrbn_ray.federated.model_checks import forward_macs, model_facts
from fedrbn_ray.federated.spec import TrialSpec
from fedrbn_ray.reporting.tables.published import published


def cost(at_users, forward=1, **values):
    rows = np.arange(111)
    users = [User(k, "d", k < at_users, rows, rows, rows) for k in range(50)]
    return cost_of(TrialSpec.of(make_settings(**values), 10), users, forward)


def cost_of(spec, users, forward):
    passes = [spec.method._passes(at, any(user.at for user in users)) for at in (False, True)]
    return round_cost(spec.settings, users, passes, forward)


def test_the_forward_macs_of_the_small_model():
    f = TrialSpec.of(make_settings(), 10).network()
    convolutions = 13**2 * 16 * 3 * 16 + 6**2 * 32 * 16 * 9 + 3**2 * 64 * 32 * 9
    assert forward_macs(f, 28) == convolutions + 576 * 128 + 128 * 10


@pytest.mark.parametrize(("preset", "macs"), [("digits", 47_767_552), ("domainnet", 923_069_120)])
def test_fast_paths_do_not_change_the_forward_macs(preset, macs):
    spec = TrialSpec.of(make_settings(preset=preset), 10)
    assert forward_macs(spec.network(), spec.settings.image_size) == macs


@pytest.mark.parametrize(
    ("benchmark", "pool", "images", "tolerance"),
    [("digits", 7430, 6400, {"abs": 0.1}), ("domainnet", 4864, 5760, {"rel": 0.005})],
)
def test_paper_macs_gives_column_t(benchmark, pool, images, tolerance, record_property):
    domains = [Domain(name, range(pool), range(500)) for name in DOMAINS[benchmark]]
    points = resolve({"preset": benchmark}, space=load_space("benchmark"))[1]
    columns = {(1, "all"): "all", (0.2, "all"): "20%", (1, domains[0].name): "first"}
    errors = []
    for trial in make_trials([p for p in points if p.method != "fedrob"], domains, 10):
        assert trial.cost.padded_images == images
        for settings, bn in trial.points:
            row = published("benchmark", benchmark)[settings["method"], settings["lambda"], bn]
            theirs = float(row[columns[settings["at_ratio"], settings["at_domains"]]]["tera_macs"])
            assert trial.cost.paper_macs / 1e12 == pytest.approx(theirs, **tolerance)
            errors.append(
                abs(trial.cost.paper_macs / 1e12 - theirs) / ("abs" in tolerance or theirs)
            )
    assert len(errors) == 21
    record_property("largest_error", float(max(errors)))


@needs_shared("published.csv")
def test_the_published_figures_are_the_papers():
    ours = ROOT / "fedrbn_ray/reporting/tables/published.csv"
    assert ours.read_bytes() == (SHARED / "published.csv").read_bytes()


@pytest.mark.parametrize(
    ("preset", "first_layer"), [("digits", 28**2 * 64 * 75), ("domainnet", 63**2 * 64 * 363)]
)
@pytest.mark.parametrize(
    ("at", "lambda_", "backward_passes"), [(1, 0, 2), (0, 0, 1), (0, 0.5, 2), (0, 1, 1)]
)
def test_macs_agrees_with_the_flop_counter_on_the_papers_networks(
    preset, first_layer, at, lambda_, backward_passes, record_property
):
    spec = TrialSpec.of(make_settings(preset=preset, lambda_=lambda_), 10)
    method, size = spec.method, spec.settings.image_size
    with torch.device("meta"):  # Shapes are enough for counting.
        f = spec.network("meta")
        x, y = torch.zeros(2, 3, size, size), torch.zeros(2, dtype=torch.int64)
    # Plain steps, with no BN folded. The counter's hooks cannot take a leaf tensor.
    f.fixed = lambda bn: lambda x: f(x.clone(), bn, "eval")
    with FlopCounterMode(display=False) as counter:
        backward(method, make_step(f, x, y, PGD(0.1, 7, None), at))
    counted = counter.get_total_flops() / 2 / len(x)
    ours = method._passes(at, True).macs(forward_macs(f, size))
    record_property("excess", ours / counted - 1)
    assert ours == pytest.approx(counted, rel=0.05)
    # All of the rest: training needs no gradient for the image itself.
    assert ours - counted == backward_passes * first_layer


def test_macs_counts_real_images_and_paper_macs_full_batches():
    assert cost(10)[:2] == (111 * (10 * 20 + 40 * 6), 128 * (10 * 24 + 40 * 6))
    assert cost(50, attack_steps=2)[:2] == (111 * 50 * 10, 128 * 50 * 9)
    assert cost(10, users_per_round=5).macs == cost(10).macs / 10
    assert cost(0).macs == 111 * 50 * 3  # With no source, λ counts as 0.


@pytest.mark.parametrize("values", [*({"lambda_": v} for v in (0, 0.5, 1)), {"method": "fedrob"}])
def test_macs_agrees_with_the_flop_counter_on_a_real_round(values):
    def architecture():  # The first layer's input gradient is never needed, so it is kept tiny.
        wide = [nn.Conv2d(1, 64, 1), nn.BatchNorm2d(64), nn.Conv2d(64, 64, 3, padding=1)]
        return nn.Sequential(nn.Conv2d(3, 1, 1), *wide, nn.Flatten(), nn.Linear(4096, 3))

    server = toy_federation(
        toy_data(at=(0,)), architecture, fast=False, attack_steps=7, image_size=8, **values
    )
    state = run_rounds(server, 1)
    with FlopCounterMode(display=False) as counter:
        server.run_round(state)
    forward = forward_macs(server.spec.network(), 8)
    expected = cost_of(server.spec, server.users, forward).macs
    assert counter.get_total_flops() / 2 == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("model", MODELS)
def test_a_shipped_models_layers_hold_all_of_its_macs(model):
    spec = TrialSpec.of(make_settings(model=model, image_size=64 if model == "alexnet" else 28), 10)
    counted = forward_macs(spec.network(), spec.settings.image_size)
    assert model_facts(spec).forward_macs == counted
