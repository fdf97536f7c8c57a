"""A finished grid takes more points, and some of its trials can be trained anew."""

from pathlib import Path

import pytest
from folders import without_figures
from pandas.testing import assert_frame_equal

from fedrbn_ray import api
from fedrbn_ray.experiments.run import new_folder
from fedrbn_ray.train import _run

TINY = {"backend": "local", "users_per_domain": 3, "image_size": 8, "attack_steps": 1}
TINY |= {"rounds": 3, "warmup_rounds": 1, "eval_every": 1, "max_train": 24, "batch_size": 8}
MINE = """
from fedrbn_ray.api import Method

class Mine(Method):
    def st_loss(self, step):
        return {} * super().st_loss(step)
"""


@pytest.fixture
def sweep(digits, tmp_path):
    def call(space, out="grown", **flags):
        with without_figures():
            return api.sweep(space, digits, out=tmp_path / out, resume=True, **TINY | flags)

    return call


def files(folder):
    return {f: (f.read_bytes(), f.stat().st_mtime_ns) for f in folder.rglob("*") if f.is_file()}


def test_a_sweep_grown_in_three_steps_is_the_whole_one_and_keeps_its_files(sweep, tmp_path):
    methods = {"method": ["fatbn", "fedrbn"], "lambda": [1, 0.5]}
    steps = [{"lambda": [0.5]}, methods, {"at_ratio": [0.1, 0.2, 0.7]} | methods]
    before, trained = {}, []
    for space in steps:
        trained.append(names := set())
        grown = sweep(space, on_round=lambda report, names=names: names.add(report["trial"]))
        now = files(tmp_path / "grown/trials")
        assert before.items() <= now.items()
        before = now
    assert [*map(len, trained)] == [1, 2, 3] and trained[0] == {"fedrbn_seed=0"}
    assert set(grown.results["trial"]) == set().union(*trained)
    whole = sweep(steps[-1], out="whole")
    assert_frame_equal(*(run.results.drop(columns="trial") for run in (grown, whole)))
    assert not api.evaluate(grown, "fgsm", check_samples=0, backend="local").empty

    with pytest.raises(ValueError, match="cannot continue"):
        sweep(methods)


def test_a_new_test_time_bn_is_only_tested(sweep):
    sweep({"lambda": [0.5]})
    space = {"test_bn": ["clean", "adv"]}
    grown, whole = sweep(space, on_round=pytest.fail), sweep(space, out="whole")
    assert_frame_equal(grown.results, whole.results)
    assert_frame_equal(grown.users, whole.users)


def weights(run):
    return Path(run, "trials/Mine_seed=0/last.safetensors").read_bytes()


def test_an_edited_method_is_rerun_and_the_baseline_stays(sweep, tmp_path):
    (file := tmp_path / "mine.py").write_text(MINE.format(1))
    space, attack = {"method": ["fatbn", f"{file}:Mine"]}, {"check_samples": 0, "backend": "local"}
    first = sweep(space)
    api.evaluate(first, "fgsm", **attack)
    baseline, old = files(tmp_path / "grown/trials/fatbn_seed=0"), first.evaluations
    unedited = weights(first)
    file.write_text(MINE.format(0.25))
    with pytest.raises(ValueError, match="unknown trial or method 'mine'"):
        sweep(space, rerun="mine")

    again, whole = sweep(space, rerun=f"{file}:Mine"), sweep(space, out="whole")
    assert files(tmp_path / "grown/trials/fatbn_seed=0") == baseline
    assert_frame_equal(again.results, whole.results)
    assert unedited != weights(again) == weights(whole)
    assert again.rounds.groupby("trial").size().tolist() == [3, 3]
    assert_frame_equal(api.load_results(tmp_path / "grown/before-resume-1"), first.results)
    assert again.evaluations["trial"].tolist() == ["fatbn_seed=0"] and len(old) == 2
    assert_frame_equal(*(api.evaluate(run, "fgsm", **attack) for run in (again, whole)))


def test_a_dry_run_lists_what_the_stored_run_lacks(digits, tmp_path, capsys):
    def train(*flags):
        where = ["--data", str(digits), "--out", str(tmp_path / "run"), "--backend", "local"]
        _run([*where, "--users-per-domain", "4", "--rounds", "3", *flags])
        return " ".join(capsys.readouterr().out.split())

    train()
    assert train("--resume", "--dry-run") == "Resuming: 1 of 1 trials are done"
    assert "fedrbn_seed=0 8 2 7 " in train("--resume", "--dry-run", "--rounds", "10")


def test_runs_that_start_together_get_folders_of_their_own():
    assert len({new_folder("train") for _ in range(20)}) == 20
