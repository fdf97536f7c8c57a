"""What a release stored opens in this one, and a program against it still works."""

import importlib
import json
import shutil
import sys
from itertools import count

import pytest
from folders import interrupted_after, printed, without_figures
from pandas.testing import assert_frame_equal
from processes import table
from safetensors.numpy import load_file
from support import ROOT
from torch.testing import assert_close

from fedrbn_ray import api
from fedrbn_ray.config.request import Request
from fedrbn_ray.runs.checkpoint_file import read_checkpoint
from fedrbn_ray.runs.folder import RunFolder
from fedrbn_ray.runs.jobs import REVISION, stored_jobs
from fedrbn_ray.runs.manifest import parse_manifest
from fedrbn_ray.runs.migrations import upgrade
from fedrbn_ray.runs.reader import StoredRun
from fedrbn_ray.runs.store import Folder
from fedrbn_ray.utils import plugins

FIXTURES = ROOT / "tests/fixtures"
# Another Python may give the program's code another digest.
AS_STORED = {"at_ratio": 0.3, "resume": True, "backend": "local", "same_code": True}


def test_a_run_of_release_0_4_is_read_attacked_exported_and_extended(program, tmp_path):
    run = api.load_run(shutil.copytree(FIXTURES / "release_0_4/run", tmp_path / "run"))
    assert run.results["at_ratio"].tolist() == [0.3, 0.4] * 2
    assert len(run.rounds) == 6 and len(run.users) == 12 and len(printed(tmp_path / "run")) > 8

    stored, how = (
        run.evaluations[table(tmp_path / "run", "evaluations").columns],
        {"backend": "local", "check_samples": 0},
    )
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
    plugins.forget("program:net")  # Another release's program has one too.
    module = importlib.import_module("program")
    monkeypatch.chdir(tmp_path)
    module.write_data()
    run = api.load_run(shutil.copytree(FIXTURES / "release_0_7/run", tmp_path / "run"))
    assert run.results["worst_ra"].isna().all() and "worst RA" not in printed(run.folder)[2]
    assert len(StoredRun(run).outcomes("fedrbn_seed=0", "adv").examples) == 2
    assert api.export(run, 1, out=tmp_path / "user.pt").exists()
    attacked = api.evaluate(run, backend="local", check_samples=0)
    assert attacked["sa"].tolist() == run.results["sa"].tolist()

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


@pytest.fixture
def program(tmp_path, monkeypatch):
    """It also stored `format_1_last` and `format_2`. Never write those again: migrate them."""
    monkeypatch.syspath_prepend(FIXTURES / "release_0_4")
    monkeypatch.delitem(sys.modules, "program", raising=False)
    monkeypatch.chdir(tmp_path)
    plugins.forget("program:net")  # Another release's program has one too.
    (module := importlib.import_module("program")).write_data()
    with without_figures():
        yield module


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_has_its_tables(run, sample):
    for name in ("results", "users", "rounds", "evaluations"):
        stored = table(sample, name).dropna(axis="columns", how="all").astype(str)
        assert_frame_equal(getattr(api.load_run(run), name)[stored.columns].astype(str), stored)


@pytest.mark.parametrize("sample", ["release_0_4/run", "format_1_last", "format_2"])
def test_a_stored_run_is_read_and_exported_without_a_write(program, tmp_path, sample):
    before = contents(run := shutil.copytree(FIXTURES / sample, tmp_path / "run"))
    assert api.load_run(run).evaluations["ra"].tolist() == table(run, "evaluations")["ra"].tolist()
    assert any("FGSM" in line for line in printed(run, kind="evaluations"))
    assert api.export(run, 1, trial="fedrbn_seed=0", out=tmp_path / "user.pt").exists()
    assert contents(run) == before


@pytest.mark.parametrize("sample", ["format_1_last", "format_2"])
def test_a_stored_run_keeps_every_row_and_is_attacked_and_extended(program, tmp_path, sample):
    run = shutil.copytree(FIXTURES / sample, tmp_path / "run")
    assert_has_its_tables(run, FIXTURES / sample)
    program.sweep(run, rounds=3, on_round=pytest.fail, **AS_STORED)
    assert_has_its_tables(run, FIXTURES / sample)
    assert not [*run.glob("before-resume-*"), *run.glob("evaluations/images/*")]
    assert ("Ours" in (run / "report/summary.md").read_text()) == (sample == "format_2")
    attacked = api.evaluate(run, backend="local", check_samples=0)
    assert attacked["attack"].tolist() == ["fgsm", "fgsm", "pgd", "pgd"]
    assert set(program.sweep(run, rounds=5, **AS_STORED).results["rounds"]) == {5}
    assert StoredRun(run).trials["fedrbn_seed=0"]["notices"] == ["continued from round 3"]


def test_rows_that_format_1_has_lost_are_named_and_made_again(program, tmp_path):
    run = shutil.copytree(FIXTURES / "format_1_last", tmp_path / "run")
    lines = (run / "users.csv").read_text().splitlines(keepends=True)
    (run / "users.csv").write_text("".join(lines[:-3]))
    with pytest.raises(ValueError, match=r"users\.csv has lost rows of Averaged_seed=0"):
        api.load_run(run)
    again = program.sweep(run, rounds=3, **AS_STORED)
    assert len(again.users) == len(lines) - 1 and len(again.evaluations) == 2


def test_an_edited_score_of_format_1_never_becomes_a_fact(program, tmp_path):
    run = shutil.copytree(FIXTURES / "format_1_last", tmp_path / "run")
    (true := table(run, "results")).assign(sa=99.0).to_csv(run / "results.csv", index=False)
    with pytest.raises(ValueError, match="edited or damaged"):
        api.load_run(run)
    assert program.sweep(run, rounds=3, **AS_STORED).results["sa"].tolist() == true["sa"].tolist()


def test_weights_that_were_away_during_an_upgrade_are_good_once_back(program, tmp_path):
    run = shutil.copytree(FIXTURES / "format_1_last", tmp_path / "run")
    away = (weights := run / "trials/fedrbn_seed=0/model.safetensors").rename(tmp_path / "away")
    upgrade(Folder(run), RunFolder(Folder(run)).manifest)
    away.rename(weights)
    assert api.export(run, 1, trial="fedrbn_seed=0", out=tmp_path / "user.pt").exists()


def test_an_upgrade_that_is_cut_short_anywhere_loses_nothing(tmp_path):
    sample = FIXTURES / "format_1_last"
    for changes in count():
        store = Folder(shutil.copytree(sample, tmp_path / str(changes)))
        with interrupted_after(changes) as interrupted:
            upgrade(store, RunFolder(store).manifest)
        assert_has_its_tables(store.path, sample)
        upgrade(store, RunFolder(store).manifest)
        assert_has_its_tables(store.path, sample)
        if not interrupted:
            break
    assert changes > 6
