"""A trial that goes on from a checkpoint is the trial that never stopped."""

import resource
import shutil
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_equal
from support import ROOT, flat, same, toy_federation

from fedrbn_ray.config.catalogue import METHODS
from fedrbn_ray.federated.final_test import final_test
from fedrbn_ray.runs import checkpoint_file, checkpoints
from fedrbn_ray.runs.checkpoint_file import DamagedError, read_checkpoint
from fedrbn_ray.runs.checkpoints import Checkpoints
from fedrbn_ray.runs.store import Folder
from fedrbn_ray.utils.errors import StorageError


@pytest.fixture(autouse=True)
def every_round_is_saved(monkeypatch):
    monkeypatch.setattr(checkpoints, "WORK_PER_SAVE", 0)


def go(path, stop=None, notices=None, fingerprint="f", **values):
    training = toy_federation(**{"image_size": 8, "rounds": 7, "eval_every": 2} | values)
    saved = Checkpoints(Folder(path), ".", training.spec.settings, fingerprint)
    notify = ([] if notices is None else notices).append
    training.checkpoint = saved.load(notify) or training.checkpoint
    while not training.finished and training.last.round != stop:
        training.step()
        saved.save(training.checkpoint, training.finished)
    return training


def assert_same_trial(first, second):
    assert same(flat(first.last), flat(second.last))
    assert same(flat(first.chosen), flat(second.chosen))
    assert_equal(final_test(first, [None]).tests, final_test(second, [None]).tests)


def files(path):
    return sorted(file.name for file in path.glob("checkpoints/*"))


@pytest.mark.parametrize("method", METHODS)
def test_stopping_after_every_round_changes_nothing(tmp_path, method):
    values = {"method": method, "users_per_round": 2}
    for stop in range(1, 7):
        go(tmp_path / "broken", stop, **values)
        assert len(files(tmp_path / "broken")) == min(stop, 2)
    assert_same_trial(go(tmp_path / "broken", **values), go(tmp_path / "whole", **values))
    assert files(tmp_path / "broken") == ["round-000007.safetensors"]


def test_an_extended_trial_forgets_that_its_old_last_round_was_validated(tmp_path, monkeypatch):
    def outcomes(server, state, split, test_bn):  # Round 3 is the best.
        score = checkpoint_file.Score(50 - abs(state.round - 3.1), 50)
        return [SimpleNamespace(score=score, metrics={})] * len(server.users)

    monkeypatch.setattr("fedrbn_ray.federated.training.Trainer.outcomes", outcomes)
    assert go(tmp_path, rounds=3).chosen.round == 3
    assert go(tmp_path, rounds=3).chosen.round == 3
    assert go(tmp_path, rounds=7).chosen.round == 4


@pytest.fixture(scope="module")
def content(tmp_path_factory):
    go(path := tmp_path_factory.mktemp("saved"), rounds=3)
    return (path / "checkpoints/round-000003.safetensors").read_bytes()


@given(data=st.data())
def test_any_cut_or_flipped_bit_is_noticed(content, data):
    place, bit = data.draw(st.integers(0, len(content) - 1)), data.draw(st.integers(0, 7))
    flipped = content[:place] + bytes([content[place] ^ 1 << bit]) + content[place + 1 :]
    for damaged in (content[:place], flipped):
        with pytest.raises(DamagedError):
            read_checkpoint(damaged)


@pytest.mark.parametrize("damaged", [[5], [4, 5]])
def test_a_damaged_checkpoint_falls_back_to_the_one_before_or_to_the_start(tmp_path, damaged):
    go(tmp_path, 5)
    for round_ in damaged:
        (tmp_path / f"checkpoints/round-{round_:06}.safetensors").write_bytes(b"")
    (tmp_path / "checkpoints/.partial-of-a-killed-writer").touch()
    assert_same_trial(go(tmp_path, notices=(notices := [])), go(tmp_path / "whole"))
    assert len(notices) == len(damaged) and len(files(tmp_path)) == 1


@pytest.mark.parametrize("other", [{"lr": 0.2}, {"fingerprint": "g"}])
def test_another_trials_checkpoint_is_refused(tmp_path, other):
    go(tmp_path, 3)
    with pytest.raises(StorageError, match="is another trial's"):
        go(tmp_path, **other)


def test_a_checkpoint_beyond_the_last_round_is_passed_over_and_kept(tmp_path):
    go(tmp_path, 3)
    assert_same_trial(go(tmp_path, rounds=2), go(tmp_path / "whole", rounds=2))
    assert files(tmp_path) == ["round-000002.safetensors", "round-000003.safetensors"]


def test_a_newer_version_is_refused_and_not_passed_over(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint_file, "CHECKPOINT_VERSION", 99)
        go(tmp_path, 2)
    with pytest.raises(StorageError, match="needs a newer"):
        go(tmp_path)


def test_a_write_that_fails_names_the_file_and_loses_no_saved_round(tmp_path):
    go(tmp_path, 3)
    before, limits = files(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(StorageError, match=r"cannot write .*round-000004.*too large"):
            go(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert files(tmp_path) == before
    assert_same_trial(go(tmp_path), go(tmp_path / "whole"))


def test_a_stored_version_1_checkpoint_goes_on(tmp_path):
    """The file is `go(path, 3, method="fedrob")`'s. Never write it again: migrate it."""
    shutil.copytree(ROOT / "tests/fixtures/checkpoint_1", tmp_path / "checkpoints")
    checkpoint = go(tmp_path, 3, method="fedrob").checkpoint
    assert (checkpoint.last.round, checkpoint.best.round, set(checkpoint.last.kept)) == (
        3,
        2,
        {0, 2},
    )
    ours, whole = (flat(go(tmp_path / name, method="fedrob").last) for name in (".", "whole"))
    assert all(ours[key] == pytest.approx(whole[key], abs=1e-6) for key in whole)
