"""The baselines must do the product's work, or the benchmark's ratios mean nothing."""

import re
import sys

import pytest
import torch
from processes import succeed
from support import ROOT, make_settings, run_rounds, without_start
from torch.testing import assert_close

from benchmarks import contenders
from benchmarks.baselines import networks, serial
from benchmarks.baselines.job import User, load_job
from benchmarks.measure import measure
from benchmarks.speed import JOBS, Turn, _table
from fedrbn_ray.datasets.dataset import Dataset
from fedrbn_ray.datasets.users import User as OurUser
from fedrbn_ray.federated.client import Client
from fedrbn_ray.federated.spec import TrialSpec
from fedrbn_ray.federated.training import Trainer
from fedrbn_ray.models import registry
from fedrbn_ray.models.kernels.inner_layers import traced_layers
from fedrbn_ray.models.quirks import ModelQuirks


@pytest.mark.parametrize(
    "values",
    [
        {"lambda_": 0},
        {"lambda_": 1},
        {"method": "fatbn"},
        {"model": "digit-net"},
        {
            "model": "cifar-resnet18",
            "method": "fatbn",
            "image_size": 16,
        },  # At 8, BN of 3 is chaotic.
    ],
)
def test_the_serial_loop_trains_the_products_model(values, monkeypatch):
    settings = make_settings(
        warmup_rounds=0, batch_size=3, attack_steps=2, lr=0.01, clip_norm=0.5, **values
    )
    torch.manual_seed(0)
    side = settings.image_size
    images, labels = torch.rand(16, 3, side, side).double(), torch.randint(10, (16,))
    shares = list(enumerate(torch.arange(16).split([6, 3, 3, 4])[:3]))
    net = networks.Net(settings.model_dump()).double()

    def architecture():
        module = registry.architecture(settings.model, 10, side)().double()
        module.flatten = torch.nn.Flatten()  # Ours orders the features differently.
        assert not module.load_state_dict(net.shared(), strict=False).unexpected_keys
        return module

    users = [OurUser(k, "d", k < 2, *[rows.numpy()] * 3) for k, rows in shares]
    client = Client(Dataset(images.numpy(), labels.numpy(), (), 10))
    spec = TrialSpec(
        without_start(settings),
        architecture,
        10,
        ModelQuirks(inner_layers=traced_layers(architecture())),
        shuffle=False,
    )
    ours = run_rounds(Trainer(spec, users, client), 2)

    monkeypatch.setattr(torch, "randperm", torch.arange)
    monkeypatch.setattr(torch.Tensor, "uniform_", lambda tensor, *_: tensor.zero_())
    users = [User(k < 2, *[(images[rows], labels[rows])] * 3) for k, rows in shares]
    shared, bns = {k: t.clone() for k, t in net.shared().items()}, [net.bn() for _ in users]
    for round_ in (1, 2):
        shared, bns = serial.run_round(net, shared, bns, users, round_, settings.model_dump())
    for user, bn in enumerate(bns):
        for name, array in (ours.shared | ours.local[user]).items():
            assert_close(torch.tensor(array), (shared | bn)[name], rtol=0, atol=1e-10)


FLOWER = ROOT / ".venv-flower/bin/python"


@pytest.mark.skipif(bool(contenders.why_not_flower(FLOWER)), reason="Flower is not installed")
def test_flower_trains_the_serial_loops_model(tmp_path):
    # One batch a user and no attack radius, so that their random draws do not matter.
    job = contenders.Job({"max_train": 50, "rounds": 3, "warmup_rounds": 0, "epsilon": 0, "lr": 1})
    ours, theirs = contenders.serial(job, tmp_path, 1), contenders.flower(job, tmp_path, FLOWER, 2)
    assert theirs.norms == pytest.approx(ours.norms, rel=1e-3) and len(ours.norms) == 10


def test_the_ratios_are_taken_within_a_turn():
    def turn(rate, ours, theirs):
        product = contenders.Outcome(
            99, 3e9, ours, orchestration=0.04, macs=1000, whole_seconds=2 * ours
        )
        return Turn(
            rate,
            {"ours": product, "theirs": contenders.Outcome(99, 1e9, theirs, whole_seconds=theirs)},
        )

    table = _table(JOBS["standard"], ["ours", "theirs"], [turn(100, 10, 30), turn(50, 25, 50)])
    columns = {column.header: list(column.cells) for column in table.columns}
    assert columns["times ours"][1] == "2.50 (2.00 to 3.00)"
    assert columns["whole, times ours"][1] == "1.25 (1.00 to 1.50)"
    assert columns["effective share of the rate"] == ["90% (80% to 100%)", "37% (33% to 40%)"]
    assert columns["orchestration"] == ["4.0% (4.0% to 4.0%)", ""]


def test_the_standard_job_is_the_papers(tmp_path):
    (trial,), users = load_job(str(JOBS["standard"].export(tmp_path / "job.pt")), "cpu")
    assert [len(user.train[1]) for user in users] == [111] * 50
    assert sum(user.at for user in users) == 10
    assert (trial["model"], trial["lambda"], trial["batch_size"]) == ("digit-net", 0.5, 32)


def test_the_resnet_job_is_four_at_users_of_64_images(tmp_path):
    job = JOBS["resnet"].with_data(tmp_path / "data")
    (trial,), users = load_job(str(job.export(tmp_path / "job.pt")), "cpu")
    assert [(user.at, *user.train[0].shape) for user in users] == [(True, 64, 3, 32, 32)] * 4
    assert (trial["model"], trial["attack_steps"]) == ("cifar-resnet18", 10)


def test_peak_memory_counts_child_processes(tmp_path, monkeypatch):
    # It changes whenever another test starts a process with torch.
    monkeypatch.setattr("benchmarks.measure._own_share", lambda: 0)

    def peak(megabytes):
        child = f"import time; held = b'x' * {megabytes} * 10**6; time.sleep(1.5)"
        parent = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])"
        return measure([sys.executable, "-c", parent], tmp_path / "log").peak_bytes

    assert peak(300) - peak(0) == pytest.approx(300e6, rel=0.1)


@pytest.mark.slow
def test_the_command_prints_its_table():
    flags = ["--job", "sweep", "--turns", "1", "--rounds", "2", "--images", "10"]
    printed = succeed([sys.executable, "-m", "benchmarks.speed", *flags], ROOT).stdout
    assert re.search(
        r"fedrbn-ray +[\d.]+ +1\.00( +[\d.]+){4} *\n serial loop( +[\d.]+){6}", printed
    )
