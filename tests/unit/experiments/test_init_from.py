"""`--init-from`, and odd models through a whole run."""

import shutil
from argparse import Namespace
from dataclasses import replace
from itertools import permutations

import numpy as np
import odd_models
import pytest
import safetensors.torch
import timm
import torch
import torchvision
from safetensors.numpy import load_file
from support import make_settings, same, toy_data

from fedrbn_ray import api
from fedrbn_ray.experiments.preparing import Models
from fedrbn_ray.federated.training import initial_state
from fedrbn_ray.utils.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
USERS = toy_data()[1]
LABELS = np.arange(30) % 3
IMAGES = np.random.default_rng(0).integers(256, size=(30, 8, 8, 3), dtype=np.uint8)
TOY = {"image_size": 8, "users_per_domain": 2, "at_ratio": 0.5, "rounds": 2, "warmup_rounds": 1}
TOY |= {"attack_steps": 1, "eval_every": 0, "backend": "local", "model": "odd_models:Base"}


def train(out, labels=LABELS, **values):
    return api.train({"a": (IMAGES, labels)}, out=out, **TOY | values)


def start_of(init_from, model="odd_models:Base", classes="012", users=USERS, **values):
    """The model, and each user's first tensors."""
    values = make_settings(
        **{"image_size": 8, "model": model, "init_from": str(init_from)} | values
    )
    prepared = Models(classes).prepare(values)
    state, _ = initial_state(prepared.spec, users, prepared.start)
    return prepared, [state.shared | state.local[user.id] for user in users]


def logits_before_training(prepared, tensors, x):
    spec = prepared.spec
    # Folding BN rounds otherwise, which float64 tells from a fault.
    exact = replace(spec, architecture=lambda: spec.architecture().double()).network()
    for f in (exact, network := spec.network()):
        f.load(f.place(tensors))
    torch.testing.assert_close(exact.fixed("adv")(x.double()), exact.plain("adv")(x.double()))
    return network.plain("adv")(x)


@pytest.fixture
def weights():
    torch.manual_seed(1)
    (net := odd_models.Base(3))(torch.rand(4, 3, 8, 8))
    return net.state_dict()


SAVES = {
    "plain.pt": torch.save,
    "plain.safetensors": safetensors.torch.save_file,
    "checkpoint.pth": lambda state, path: torch.save({"epoch": 3, "state_dict": state}, path),
    "research.pt": lambda state, path: torch.save(
        {"model": "base", "args": Namespace(lr=1), "best": np.float64(1), "net": state}, path
    ),
    "lightning.ckpt": lambda state, path: torch.save(
        {"state_dict": {"loss.weight": torch.ones(3)} | {f"net.{k}": state[k] for k in state}}, path
    ),
    "parallel.pt": lambda state, path: torch.save({f"module.{k}": state[k] for k in state}, path),
}


@pytest.mark.parametrize("name", SAVES)
def test_both_sets_of_statistics_start_from_a_file(name, weights, tmp_path):
    SAVES[name](weights, tmp_path / name)
    prepared, (tensors, *_) = start_of(tmp_path / name)
    for ours in ("bn.clean_var", "bn.adv_var", "head.weight", "conv.bias"):
        assert np.array_equal(tensors[ours], weights[ours if "_" not in ours else "bn.running_var"])
    assert not prepared.start.new and "--normalize half" in next(prepared.notes(USERS))


def test_other_classes_get_a_new_head_and_lora_its_adapters(weights, tmp_path):
    torch.save(weights, file := tmp_path / "w.pt")
    prepared, (tensors, *_) = start_of(file, "odd_models:lora", "012345")  # As wide as `mix`.
    assert prepared.start.new == ["head.weight", "head.bias", "mix.lora_A", "mix.lora_B"]
    assert np.array_equal(tensors["mix.weight"], weights["mix.weight"])


def test_a_head_in_the_root_is_new_alone_and_an_infinite_mask_loads(tmp_path):
    for name, new in (("Prototypes", ["centres"]), ("Masks", ["head.weight", "head.bias"])):
        torch.save(getattr(odd_models, name)(7).state_dict(), file := tmp_path / "w.pt")
        assert start_of(file, f"odd_models:{name}")[0].start.new == new


def test_a_wrapped_model_takes_a_bare_ones_run_and_the_other_way_round(tmp_path):
    models = {"odd_models:Base": "", "odd_models:wrapped": "outer.clean_net."}
    for (trained, theirs), (model, ours) in permutations(models.items()):
        run = train(tmp_path / f"run{len(theirs)}", model=trained, method="fatavg-dbn")
        stored, tensors = (
            load_file(f"{run.folder}/model.safetensors"),
            start_of(run.folder, model)[1][0],
        )
        for name in ("bn.adv_var", "bn.clean_var", "head.weight"):
            assert np.array_equal(tensors[ours + name], stored[f"shared/{theirs}{name}"])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda w: {k: v for k, v in w.items() if k != "mix.bias"}, "it lacks mix.bias"),
        (lambda w: w | {"more.weight": torch.ones(1)}, "no place for its more.weight"),
        (lambda w: w | {"conv.bias": torch.ones(5)}, r"conv.bias has the shape \(5,\), not \(4,\)"),
        (lambda w: w | {"conv.bias": torch.ones(4) / 0}, "conv.bias that is not finite"),
        (lambda w: {"model": w, "state_dict": w}, "holds no state_dict, but model, state_dict"),
        (lambda w: {f"{p}.{k}": w[k] for p in ("ema", "net") for k in w}, "under ema., net."),
        (lambda w: w | {"head.bias": torch.ones(9), "more.weight": torch.ones(1)}, "no place for"),
        (lambda w: odd_models.Base(3), "would run code"),
    ],
)
def test_weights_that_do_not_fit_are_refused(content, cause, weights, tmp_path):
    torch.save(content(weights), tmp_path / "w.pt")
    with pytest.raises(InputError, match=cause):
        start_of(tmp_path / "w.pt")


@pytest.mark.parametrize("name", ["plain.pt", "plain.safetensors"])
@pytest.mark.parametrize("size", [0, 500])
def test_a_cut_file_is_named(name, size, weights, tmp_path):
    SAVES[name](weights, file := tmp_path / name)
    file.write_bytes(file.read_bytes()[:size])
    with pytest.raises(InputError, match=name):
        start_of(file)


def test_a_run_goes_on_in_another(tmp_path):
    first = train(tmp_path / "first", normalize="imagenet")
    stored = load_file(f"{first.folder}/model.safetensors")
    users = [type(user)(**vars(user) | {"domain": "a"}) for user in USERS[:2]]
    prepared, theirs = start_of(first.folder, users=users)
    for k, tensors in enumerate(theirs):
        own = {
            n.split("/")[1]: a for n, a in stored.items() if n.startswith(("shared", f"user{k}"))
        }
        assert same(tensors, own)
    assert prepared.spec.normalization.name == "imagenet" and not list(prepared.notes(users))

    prepared, (tensors, *_) = start_of(first.folder, classes="xyz")
    mean = (stored["user0/bn.adv_mean"] + stored["user1/bn.adv_mean"]) / 2
    assert tensors["bn.adv_mean"] == pytest.approx(mean) and "mean" in next(prepared.notes(USERS))
    assert prepared.start.new == ["head.weight", "head.bias"]
    with pytest.raises(InputError, match="its model is odd_models:Base"):
        start_of(first.folder, "small")

    second = train(tmp_path / "second", init_from=first)
    assert second.results["normalize"].item() == "imagenet"
    shutil.rmtree(first.folder)
    attacked = api.evaluate(second, backend="local", check_samples=0)
    assert attacked[["ra", "sa"]].equals(second.results[["ra", "sa"]])


def test_a_resume_has_the_same_bits_and_needs_the_same_weights(weights, tmp_path):
    torch.save(weights, file := tmp_path / "w.pt")
    values = {"model": "odd_models:frozen_body", "init_from": file}
    train(tmp_path / "parts", rounds=1, **values)
    runs = train(tmp_path / "parts", resume=True, **values), train(tmp_path / "whole", **values)
    resumed, whole = (load_file(f"{run.folder}/last.safetensors") for run in runs)
    assert same(resumed, whole) and np.array_equal(whole["shared/mix.bias"], weights["mix.bias"])
    torch.save(weights | {"mix.bias": torch.ones(6)}, file)
    with pytest.raises(ValueError, match=r"w\.pt has changed"):
        train(tmp_path / "parts", rounds=3, resume=True, **values)


@pytest.mark.parametrize(
    "name", ["Squeezes", "AsDict", "AsTuple", "grey", "lora", "OwnStatistics", "CachesWhenLoaded"]
)
def test_an_odd_model_is_tested_on_one_image_and_exported(name, tmp_path):
    run = train(tmp_path / "run", model=f"odd_models:{name}", max_test=2)
    assert run.users["test_images"].tolist() == [1, 1]
    assert run.results["normalize"].item() == ("model" if name == "OwnStatistics" else "half")
    # An export is checked against the run's own logits before it is written.
    exported, x = torch.load(api.export(run, 1), weights_only=False), torch.rand(1, 3, 8, 8)
    assert exported(x).shape == (1, 3) and exported(x).equal(run.model(1)(x))


def test_a_stored_run_keeps_the_moving_averages_that_its_bn_was_given(tmp_path, monkeypatch):
    """As releases up to 0.5 did under every method."""
    values = {"model": "odd_models:batch_statistics", "method": "fatavg"}
    with monkeypatch.context() as patch:
        patch.setattr(
            "fedrbn_ray.federated.spec.TrialSpec.moving_averages",
            property(lambda _: True, lambda *_: None),
        )
        runs = [train(tmp_path / str(rounds), rounds=rounds, **values) for rounds in (1, 2)]
    attacked = api.evaluate(runs[1], backend="local", check_samples=0)
    assert attacked[["ra", "sa"]].equals(runs[1].results[["ra", "sa"]])
    train(runs[0], resume=True, **values)
    resumed, whole = (load_file(f"{run.folder}/last.safetensors") for run in runs)
    assert same(resumed, whole) and "shared/bn.clean_mean" in whole


@pytest.mark.slow
@pytest.mark.parametrize("name", ["shufflenet_v2_x0_5", "googlenet"])
def test_torchvisions_published_weights_give_its_own_logits(name, tmp_path, monkeypatch):
    """Made-up ones lie where torchvision would have downloaded them to."""
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    published = torchvision.models.get_model_weights(name).DEFAULT
    (file := tmp_path / "hub/checkpoints" / published.url.rpartition("/")[2]).parent.mkdir(
        parents=True
    )
    torch.manual_seed(0)
    made_up, x = torchvision.models.get_model(name), torch.rand(4, 3, 64, 64)
    torch.optim.swa_utils.update_bn([x], made_up)  # Or its statistics would let no signal through.
    torch.save(made_up.state_dict(), file)
    theirs = torchvision.models.get_model(name, weights=published).eval()
    transform = published.transforms()
    expected = theirs(torchvision.transforms.Normalize(transform.mean, transform.std)(x))
    for given in ("pretrained", file):
        prepared, (tensors, *_) = start_of(given, name, [*map(str, range(1000))], image_size=64)
        torch.testing.assert_close(
            logits_before_training(prepared, tensors, x), expected, atol=1e-3, rtol=0
        )
    assert (expected - theirs(x)).abs().max() > 1e-2


def test_timms_published_weights_give_its_own_logits(tmp_path, monkeypatch):
    """Made-up ones in a file stand for the hub's. benchmarks/fine_tuning.py takes real ones."""
    name, x = "test_resnet.r160_in1k", torch.rand(4, 3, 32, 32)
    torch.save(timm.create_model(name, zero_init_last=False).state_dict(), tmp_path / "w.pth")
    about = replace(timm.get_pretrained_cfg(name), file=str(tmp_path / "w.pth"), mean=(0, 0.2, 1))
    monkeypatch.setitem(timm.models._registry._model_pretrained_cfgs, name, about)
    theirs = timm.create_model(name, pretrained=True).eval()
    expected = theirs(torchvision.transforms.Normalize(about.mean, about.std)(x))
    prepared, (tensors, *_) = start_of(
        "pretrained", f"timm/{name}", [*map(str, range(1000))], image_size=32
    )
    assert logits_before_training(prepared, tensors, x).equal(expected)
    assert "random weights" in next(start_of("none", f"timm/{name}", image_size=32)[0].notes(USERS))
