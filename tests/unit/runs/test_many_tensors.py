"""Runs whose users have more tensors than a safetensors header can list."""

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from fedrbn_ray import api
from fedrbn_ray.runs import tensor_files
from fedrbn_ray.runs.tensor_files import load_tensors, save_tensors


class Keeps(api.FedRBN):
    def end_user_round(self, user_round):
        user_round.kept["count"] = user_round.kept.get("count", 0) + torch.ones(
            user_round.user.id % 2
        )


TOY = {"backend": "local", "users_per_domain": 2, "image_size": 8, "attack_steps": 1}
TOY |= {"at_ratio": 0.5, "method": Keeps}


def test_a_header_beyond_the_real_limit(tmp_path):
    name = "n" * 10_000  # As long as that of a hundred tensors.
    tensors = {f"user{k}/{name}": np.full(k % 2 + 1, k) for k in range(10_100)}
    save_tensors(tmp_path / "file", tensors)
    loaded = load_tensors((tmp_path / "file").read_bytes())
    assert loaded.keys() == tensors.keys()
    assert all(np.array_equal(loaded[key], tensors[key]) for key in tensors)


def test_a_stacked_run_resumes_and_is_read_as_a_plain_one(digits, tmp_path, monkeypatch):
    plain = api.train(digits, out=tmp_path / "plain", rounds=3, **TOY)
    monkeypatch.setattr(tensor_files, "_HEADER_BYTES", 0)
    api.train(digits, out=(out := tmp_path / "stacked"), rounds=2, **TOY)
    assert "stack/0/last/kept/#" in "".join(load_file(next(out.glob("checkpoints/*"))))
    stacked = api.train(digits, out=out, rounds=3, resume=True, **TOY)
    assert stacked.results.equals(plain.results)
    ours, theirs = (tmp_path / name / "last.safetensors" for name in ("stacked", "plain"))
    assert any(name.startswith("stack/") for name in load_file(ours))
    np.testing.assert_equal(load_tensors(ours.read_bytes()), load_file(theirs))
    scores = (api.evaluate(file.parent, "fgsm", backend="local")["ra"] for file in (ours, theirs))
    assert next(scores).equals(next(scores))
    again = (
        api.train(digits, init_from=file, rounds=1, out=file.parent / "next", **TOY).rounds
        for file in (ours, theirs)
    )
    assert next(again)["clean_loss"].equals(next(again)["clean_loss"])


@pytest.mark.parametrize("gone", [["model.safetensors"], ["last.safetensors", "checkpoints/*"]])
def test_a_resume_brings_back_weights_that_are_gone(digits, tmp_path, capsys, gone):
    before = api.train(digits, out=(out := tmp_path / "out"), rounds=2, **TOY).results
    weights = {file: file.read_bytes() for file in out.glob("*.safetensors")}
    for file in [file for pattern in gone for file in out.glob(pattern)]:
        file.unlink()
    assert api.train(digits, out=out, rounds=2, resume=True, **TOY).results.equals(before)
    assert f"{gone[0]} of Keeps_seed=0 is gone" in capsys.readouterr().out
    assert {file: file.read_bytes() for file in weights} == weights
    assert (out / "before-resume-1/results.csv").exists()
