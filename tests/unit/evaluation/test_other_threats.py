"""Transferred attacks, corruptions, and unseen users under `evaluate`."""

import shutil

import imagecorruptions
import numpy as np
import pandas as pd
import pytest
import torch
from folders import printed, trained
from torch.nn.functional import cross_entropy

from fedrbn_ray import api
from fedrbn_ray.attacks.corruptions import Corruption
from fedrbn_ray.config.catalogue import CORRUPTIONS
from fedrbn_ray.datasets.users import divide
from fedrbn_ray.runs.reader import StoredRun

EPSILON = 16 / 255
ONE_STEP = {"steps": 1, "step_size": EPSILON, "epsilon": EPSILON, "attack_start": "none"}
FLAGS = {"rounds": 4, "warmup_rounds": 1, "users_per_domain": 2, "attack_steps": 2}
FLAGS |= {"max_train": 300, "max_val": 20, "max_test": 120, "image_size": 16}


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    path = tmp_path_factory.mktemp("threats") / "run"
    return trained(path, "method: [fedrbn, fatavg]", unseen_domains=1, **FLAGS)


@pytest.fixture
def run(template, tmp_path):
    return shutil.copytree(template, tmp_path / "run")


def evaluate(run, attack, **flags):
    return api.evaluate(run, attack, backend="local", check_samples=0, **flags)


def by_user(run):
    return pd.read_csv(run / "evaluations/users.csv")["ra"].tolist()


def held_images(run):
    stored = StoredRun(run)
    dataset = stored.dataset(settings := stored.settings("fedrbn_seed=0"), None)
    for user in (user for kind in divide(dataset.domains, settings) for user in kind):
        yield torch.tensor(dataset.images[user.test]) / 255, torch.tensor(dataset.labels[user.test])


def accuracy(model, x, y):
    return 100 * (model(x).argmax(1) == y).double().mean().item()


@pytest.mark.parametrize(
    ("flags", "trial", "source"),
    [
        ({}, "fedrbn_seed=0", lambda k: (k + 1) % 10),
        ({"source_user": 3}, "fedrbn_seed=0", lambda k: 4 if k == 3 else 3),
        ({"source_trial": "fatavg_seed=0"}, "fatavg_seed=0", lambda k: k),
    ],
)
def test_transfer_is_the_attack_on_another_exported_model(run, flags, trial, source):
    evaluate(run, "transfer", trial="fedrbn_seed=0", **flags, **ONE_STEP)
    stored, expected, white_box = api.load_run(run), [], []
    for k, (x, y) in enumerate(held_images(run)):
        victim = stored.model(k, trial="fedrbn_seed=0")
        for made_on, scores in [
            (stored.model(source(k), trial=trial), expected),
            (victim, white_box),
        ]:
            (gradient,) = torch.autograd.grad(cross_entropy(made_on(x.requires_grad_()), y), x)
            scores.append(accuracy(victim, (x + EPSILON * gradient.sign()).clamp(0, 1), y))
    assert by_user(run) == pytest.approx(expected) and expected != pytest.approx(white_box)


def test_the_worst_case_counts_the_runs_own_attack(run):
    table = evaluate(run, "transfer", source_trial="fatavg_seed=0")
    assert table["worst_ra"][0] <= api.load_results(run)["ra"][0] < table["ra"][0]


def test_a_source_without_its_seed_is_met_seed_for_seed(tmp_path):
    flags = FLAGS | {"rounds": 1, "max_train": 40, "max_test": 60}
    run = trained(tmp_path / "run", "method: [fatbn, fatavg]\nseed: [0, 1]", **flags)
    paired = evaluate(run, "transfer", source_trial="fatavg", **ONE_STEP)
    assert paired["trial"].tolist() == ["fatbn_seed=0", "fatbn_seed=1"]
    assert paired["source"].nunique() == 1
    single = evaluate(
        run, "transfer", source_trial="fatavg_seed=1", trial="fatbn_seed=0,fatbn_seed=1", **ONE_STEP
    )
    assert single["ra"][3] == paired["ra"][1] and single["ra"][2] != paired["ra"][0]


def test_a_white_box_attack_never_passes_for_a_transferred_one(run, tmp_path, capsys):
    within = evaluate(run, "transfer").set_index("method")["warnings"]
    assert "white-box" in within["fatavg"] and "white-box" not in str(within["fedrbn"])
    assert "white-box attack." in printed(run, kind="attacks")[-1]
    assert any("white-box attack." in line for line in printed(run, kind="comparisons"))
    with pytest.raises(ValueError, match="the one trial"):
        evaluate(
            run, "transfer", trial="fatavg_seed=0", source_trial="fatavg_seed=0", source_user=0
        )
    other = api.train(
        out=tmp_path / "other", unseen_domains="optical", backend="local", **FLAGS | {"rounds": 1}
    )
    with pytest.raises(ValueError, match="domain for domain"):
        evaluate(run, "transfer", source_run=other)
    copy = shutil.copytree(run, tmp_path / "copy")
    table = evaluate(run, "transfer", source_run=copy, source_trial="fatavg_seed=0")
    assert table["trial"][2:].tolist() == ["fedrbn_seed=0"]
    assert "fatavg_seed=0 is the source" in capsys.readouterr().out
    assert any("transferred from fatavg_seed=0@" in line for line in printed(run, kind="attacks"))


@pytest.mark.slow
def test_another_runs_model_may_be_another_network(run, tmp_path):
    other = api.train(
        out=tmp_path / "other",
        backend="local",
        model="resnet18",
        **FLAGS | {"users_per_domain": 1, "rounds": 1, "max_train": 8, "max_test": 4},
    )
    with pytest.raises(ValueError, match="5 users of the source are not the 10 of fedrbn"):
        evaluate(run, "transfer", source_run=other)
    table = evaluate(run, "transfer", source_run=other, source_user=1, test_samples=4)
    assert table["source"].str.startswith("user 1 of fedrbn_seed=0@").tolist() == [True] * 2


@pytest.mark.parametrize(
    ("attack", "flags", "message"),
    [
        ("transfer", {"source_user": 10}, "users of fedrbn_seed=0 are 0 to 9"),
        ("transfer", {"source_trial": "x"}, "unknown trial"),
        ("transfer", {"source_trial": "fatavg_seed=0", "trial": "fatavg_seed=0"}, "the one trial"),
        ("pgd", {"source_user": 1}, "source_user has no effect on pgd"),
        ("corruptions", {"epsilon": 0.1}, "epsilon has no effect"),
        ("corruptions", {"severity": 6}, "less than or equal to 5"),
        ("corruptions", {"corruption": "smog"}, "unknown corruption"),
    ],
)
def test_bad_choices_are_refused(run, attack, flags, message):
    with pytest.raises(ValueError, match=message):
        evaluate(run, attack, **flags)


def test_the_corruptions_are_the_librarys_and_depend_on_the_image_alone():
    names = [name.replace("-", "_") for name in CORRUPTIONS]
    assert names == imagecorruptions.get_corruption_names()
    pixels = np.random.default_rng(0).integers(256, size=(3, 32, 32, 3), dtype=np.uint8)
    x = torch.tensor(pixels).permute(0, 3, 1, 2) / 255
    for name in names:
        together, alone = (Corruption(name, 3)(None, each, None) for each in (x, x[2:]))
        assert together[2:].equal(alone) and not alone.equal(x[2:])
    theirs = imagecorruptions.corrupt(pixels[0], 2, "defocus_blur")
    assert (255 * Corruption("defocus_blur", 2)(None, x, None)[0]).round().permute(
        1, 2, 0
    ).tolist() == theirs.tolist()


def test_a_small_image_keeps_its_pixels_and_the_noise_its_strength():
    x = torch.rand(1, 3, 27, 27).mul(255).round() / 255
    large = torch.nn.functional.pad(x, (3,) * 4)
    assert torch.allclose(
        Corruption("brightness", 1)(None, x, None),
        Corruption("brightness", 1)(None, large, None)[..., 3:-3, 3:-3],
    )
    noisy = Corruption("gaussian_noise", 1)(None, torch.full_like(x, 0.5), None)
    assert noisy.std().item() == pytest.approx(0.08, rel=0.1)


def test_corruptions_are_averaged_and_stay_out_of_the_worst_case(run):
    flags = {"trial": "fedrbn_seed=0", "corruption": "fog,contrast", "severity": [1, 5]}
    table = evaluate(run, ["corruptions", "fgsm"], **flags)
    assert (
        table["worst_of"][0]
        == "FGSM at ε=8/255; PGD-2 (step 0.625ε) at ε=8/255; nearest classes at ε=8/255"
        and table["severity"][1:].tolist() == [1, 5] * 2
    )
    stored, fog = api.load_run(run), Corruption("fog", 5)
    expected = [
        accuracy(stored.model(k, trial="fedrbn_seed=0"), fog(None, x, y), y)
        for k, (x, y) in enumerate(held_images(run))
    ]
    assert table[["ra", "unseen_ra"]].loc[2].tolist() == pytest.approx(
        [np.mean(expected[:8]), np.mean(expected[8:])]
    )
    mean = f"fog, contrast at severity 1, 5 all {table['ra'][1:].mean():.1f} "
    assert any(mean in line for line in printed(run, kind="evaluations"))
    each = f" {table['ra'][1:3].mean():.1f} {table['ra'][3:].mean():.1f} "
    assert any(each in line for line in printed(run, kind="corruptions"))


def test_the_runs_own_attack_repeats_the_unseen_users_scores_too(run):
    columns = ["ra", "sa", "unseen_ra", "unseen_sa"]
    table = api.evaluate(run, backend="local", check_samples=20)
    assert table[columns].equals(api.load_results(run)[columns])
    assert table["images"].tolist() == [480, 480]
