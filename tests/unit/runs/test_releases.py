"""What a release stored opens in this one, and a program against it still works."""

import importlib
import json
import shutil
import sys

import pytest
from folders import printed, without_figures
from pandas.testing import assert_frame_equal
from safetensors.numpy import load_file
from support import ROOT
from torch.testing import assert_close

from fedrbn_ray import api
from fedrbn_ray.config.request import Request
from fedrbn_ray.runs.checkpoint_file import read_checkpoint
from fedrbn_ray.runs.jobs import REVISION, stored_jobs
from fedrbn_ray.runs.manifest import parse_manifest
from fedrbn_ray.runs.reader import StoredRun

FIXTURES = ROOT / "tests/fixtures"


@without_figures()
def test_a_run_of_release_0_4_is_read_attacked_exported_and_extended(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(FIXTURES / "release_0_4")
    monkeypatch.delitem(sys.modules, "program", raising=False)
    program = importlib.import_module("program")
    monkeypatch.chdir(tmp_path)
    program.write_data()
    run = api.load_run(shutil.copytree(FIXTURES / "release_0_4/run", tmp_path / "run"))
    assert run.results["at_ratio"].tolist() == [0.3, 0.4] * 2
    assert len(run.rounds) == 6 and len(run.users) == 12 and len(printed(tmp_path / "run")) > 8

    stored, how = run.evaluations, {"backend": "local", "check_samples": 0}
    assert_frame_equal(api.evaluate(run, "fgsm", **how).iloc[:, : stored.shape[1]], stored)
    assert {job.revision for job in stored_jobs(StoredRun(run)).values()} == {REVISION}
    attacked = api.evaluate(run, **how).query("attack == 'pgd'")
    assert attacked["sa"].tolist() == run.results["sa"][::2].tolist()
    assert attacked["warnings"].isna().all()
    assert api.export(run, 1, trial="Averaged_seed=0").exists()

    extended = program.sweep(run, rounds=5, resume=True, backend="local")
    whole = program.sweep(tmp_path / "whole", at_ratio=0.3, rounds=5, backend="local")
    for trial in ("fedrbn_seed=0", "Averaged_seed=0"):
        assert StoredRun(run).trials[trial]["notices"] == ["continued from round 3"]
        files = (f"{each.folder}/trials/{trial}/last.safetensors" for each in (extended, whole))
        assert_close(*map(load_file, files), rtol=0, atol=1e-4)  # Another CPU rounds otherwise.
    assert extended.results["macs"][::2].tolist() == whole.results["macs"].tolist()


def test_a_checkpoint_with_the_servers_state_opens_whole():
    """The file is SCAFFOLD's on `program.py`'s data and net. Never write it again: migrate it."""
    last = read_checkpoint((FIXTURES / "checkpoint_1_server.safetensors").read_bytes())[0].last
    assert list(last.server_kept) == ["0.weight", "0.bias", "2.weight", "2.bias"]
    mean = sum(kept["2.bias"] for kept in last.kept.values()) / 6
    assert last.server_kept["2.bias"] == pytest.approx(mean, abs=1e-6) and mean.any()
    assert (last.round, last.work["rounds"]) == (2, 2)


def test_a_run_of_release_0_7_on_own_data_goes_on_as_it_began(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(FIXTURES / "release_0_7")
    monkeypatch.delitem(sys.modules, "program", raising=False)
    module = importlib.import_module("program")
    monkeypatch.chdir(tmp_path)
    module.write_data()
    run = api.load_run(shutil.copytree(FIXTURES / "release_0_7/run", tmp_path / "run"))
    assert run.results["worst_ra"].isna().all() and "worst RA" not in printed(run.folder)[2]
    assert len(StoredRun(run).outcomes("fedrbn_seed=0", "adv").examples) == 2

    # Each of these checks the fingerprint: 28 pixels, 16 bits, and the repeats still tested.
    run = module.train(run, rounds=3, resume=True)
    assert StoredRun(run).trials["fedrbn_seed=0"]["notices"] == ["continued from round 2"]
    assert run.results[["image_size", "max_train"]].to_numpy().tolist() == [[28, 1115]]
    assert run.users["test_images"].sum() == 8 and run.results["worst_ra"].notna().all()
    assert not StoredRun(run).outcomes("fedrbn_seed=0", "adv").examples
    assert (tmp_path / "run/before-resume-1/results.csv").exists()


def test_a_run_under_calfats_preset_keeps_its_uncapped_shares():
    stored = json.loads((FIXTURES / "release_0_7/run/manifest.json").read_text())
    stored = parse_manifest(json.dumps(stored | {"preset": "cifar10-calfat"}).encode(), "run")
    request = Request({"preset": "cifar10-calfat"})
    assert request.points[0].label_skew == "dirichlet-capped"
    request.resume(stored["preset"], stored["preset_values"])
    assert request.points[0].label_skew == "dirichlet"
