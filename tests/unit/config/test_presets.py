"""The paper's networks, presets and augmentation."""

import shutil

import numpy as np
import pytest
import torch
from support import load_dataset, make_settings, run_rounds, same, scores_of, toy_federation
from torch import nn
from torch.testing import assert_close

from fedrbn_ray.datasets.dataset import Domain
from fedrbn_ray.datasets.users import make_users
from fedrbn_ray.federated.augmentation import AUGMENTATIONS
from fedrbn_ray.federated.client import Client
from fedrbn_ray.federated.model_checks import forward_macs, model_facts
from fedrbn_ray.federated.plain_loop import compare_with_plain_loop
from fedrbn_ray.federated.spec import TrialSpec
from fedrbn_ray.federated.training import Trainer
from fedrbn_ray.models.architectures import _AdaptiveAveragePool
from fedrbn_ray.utils.errors import InputError


@pytest.mark.parametrize(
    ("preset", "parameters", "macs", "bn_layers"),
    [("digits", 14_219_210, 47_767_552, 5), ("domainnet", 57_063_498, 923_069_120, 7)],
)
def test_the_networks_have_the_papers_size(preset, parameters, macs, bn_layers):
    spec = TrialSpec.of(make_settings(preset=preset), 10)
    f = spec.network()
    assert sum(p.numel() for p in f.parameters.values()) == parameters
    assert (forward_macs(f, spec.settings.image_size), len(f.bn_layers)) == (macs, bn_layers)


@pytest.mark.parametrize(
    ("model", "parameters", "macs"),
    [
        ("nin", 966_986, 222_486_528),
        ("calfat-cnn", 319_242, 30_410_240),
        ("cifar-resnet18", 11_173_962, 555_422_720),
        ("preact-resnet18", 11_172_170, 555_422_720),
        pytest.param("wrn-28-10", 36_479_194, 5_243_328_768, marks=pytest.mark.slow),
    ],
)
def test_the_cifar_networks_have_their_known_size_and_train_as_in_a_plain_loop(
    model, parameters, macs
):
    spec = TrialSpec.of(make_settings(model=model, image_size=32), 10)
    assert sum(p.numel() for p in spec.module().parameters()) == parameters
    assert model_facts(spec).forward_macs == macs
    spec = TrialSpec.of(
        make_settings(model=model, image_size=18 if model == "calfat-cnn" else 8), 10
    )
    assert not compare_with_plain_loop(spec, spec.module()).quirks.plain


@pytest.mark.parametrize(
    ("model", "least"),
    [("digit-net", 4), ("alexnet", 63), ("small", 8), ("nin", 4), ("calfat-cnn", 18)],
)
def test_a_model_takes_the_smallest_images_that_it_names(model, least):
    assert forward_macs(
        TrialSpec.of(make_settings(model=model, image_size=least), 3).network(), least
    )
    with pytest.raises(InputError, match=str(least)):
        TrialSpec.of(make_settings(model=model, image_size=least - 1), 3).network()


@pytest.mark.parametrize("side", [1, 3, 6, 7, 15])
def test_alexnets_pool_is_torchs_adaptive_one(side):
    x = torch.rand(2, 3, side, side + 1, generator=torch.Generator().manual_seed(0))
    assert_close(_AdaptiveAveragePool()(x), nn.AdaptiveAvgPool2d(6)(x))


@pytest.mark.parametrize(
    ("preset", "users", "train", "val", "rounds"),
    [("digits", 10, 111, 111, 500), ("domainnet", 5, 168, 252, 600)],
)
def test_the_presets(preset, users, train, val, rounds):
    s = make_settings(preset=preset)
    assert (s.rounds, s.warmup_rounds, s.lr, s.threat_model) == (rounds, 11, 0.01, "pixel")
    assert (s.augment == "flip-rotate") == (s.normalize == "none") == (preset == "domainnet")
    made = make_users([Domain("d", range(5000), range(5000, 6860))], s)
    assert [len(user.test) for user in made] == [1860 // users] * users
    assert {len(user.train) for user in made} == {train, train + 1}
    assert {len(user.val) for user in made} == {val, val + 1}


def test_unscaled_images_have_one_threat_model():
    def weights(**values):
        return run_rounds(toy_federation(**values), 1).shared

    assert same(weights(normalize="none"), weights(normalize="none", threat_model="released"))
    assert not same(weights(normalize="none"), weights())


def test_half_of_the_images_are_flipped_and_each_is_turned_by_up_to_30_degrees():
    images = torch.zeros(400, 3, 65, 65, dtype=torch.uint8)
    images[:, :, 31:34, 56:59] = 255
    turn = AUGMENTATIONS["flip-rotate"]
    spots = [
        i[0].nonzero().double().mean(0) - 32
        for i in turn.apply(images, turn.draw(np.random.default_rng(0), len(images)))
    ]
    down, right = np.array(spots).T
    degrees = np.degrees(np.arctan(down / right))
    assert (right < 0).mean() == pytest.approx(0.5, abs=0.1)
    assert np.percentile(degrees, [0, 25, 75, 100]) == pytest.approx([-30, -15, 15, 30], abs=3)


def test_augmentation_is_seeded_and_touches_training_only():
    plain, first, second = (
        toy_federation(augment=a) for a in ("none", "flip-rotate", "flip-rotate")
    )
    state = run_rounds(first, 1)
    assert same(state.shared, run_rounds(second, 1).shared)
    assert not same(state.shared, run_rounds(plain, 1).shared)
    assert scores_of(first, state, "test") == scores_of(plain, state, "test")


def test_alexnet_learns_from_photos(photos):
    shutil.rmtree(photos / "art")
    values = {"image_size": 64, "users_per_domain": 1, "attack_steps": 1, "val_ratio": 0.1}
    settings, dataset = make_settings(preset="domainnet", **values), load_dataset(photos, 64)
    server = Trainer(
        TrialSpec.of(settings, 3), make_users(dataset.domains, settings), Client(dataset)
    )
    state, first = server.run_round(server.initial_state())
    _, second = server.run_round(state)
    assert second.losses["clean"] < first.losses["clean"] / 2
