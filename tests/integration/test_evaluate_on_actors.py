"""`evaluate` under Ray."""

import json
import shutil

import pytest
from folders import trained
from processes import Running, command, succeed, wait_until
from support import ROOT

from fedrbn_ray import api


@pytest.mark.slow
def test_actors_give_the_same_results_and_go_on_after_a_kill(tmp_path):
    flags = {"data": "builtin", "rounds": 3, "warmup_rounds": 1, "users_per_domain": 2}
    flags |= {"max_train": 200, "max_val": 20, "max_test": 120, "attack_steps": 3}
    run = trained(tmp_path / "run", "method: fedrbn", **flags)
    here = shutil.copytree(run, tmp_path / "here")
    argv = command("evaluate", run, "--steps", 100, "--test-samples", 60, "--check-samples", 0)
    with Running([*argv, "--actors", "1"], run):
        (file,) = wait_until(lambda: [*run.glob("trials/*/attacks/*.json")])
    saved = len(json.loads(file.read_text())["attacked"])
    assert 0 < saved < 10 and not (run / "evaluations.csv").exists()
    assert f"Resuming: {saved} of 10" in succeed([*argv, "--actors", "2"]).stdout
    api.evaluate(here, steps=100, test_samples=60, check_samples=0, backend="local")
    assert file.read_bytes() == (here / file.relative_to(run)).read_bytes()


@pytest.mark.slow
def test_unseen_users_and_transfer_from_an_own_model_are_the_same_on_actors(digits, tmp_path):
    flags = {"rounds": 2, "users_per_domain": 2, "attack_steps": 1, "unseen_domains": "USPS"}
    flags["image_size"] = 28
    own = f"{ROOT / 'examples/own_model.py'}:tiny_resnet"
    source = api.train(digits, model=own, out=tmp_path / "source", backend="local", **flags)
    attack = {"source_run": source, "corruption": "snow", "severity": 2, "check_samples": 0}
    for backend in ("local", "ray"):
        run = api.train(digits, out=tmp_path / backend, backend=backend, **flags)
        api.evaluate(run, ["transfer", "corruptions"], backend=backend, **attack)
    for name in ("model.safetensors", "users.csv", "evaluations/users.csv"):
        assert (tmp_path / "local" / name).read_bytes() == (tmp_path / "ray" / name).read_bytes()
