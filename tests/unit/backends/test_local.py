"""The local back end, and what a user's own code can do there."""

import os
import random
import signal
import subprocess
import sys
import traceback

import numpy as np
import pytest
import torch
from processes import TINY, command, manifest, succeed
from reference import check_against_one_process
from support import ROOT, SHARED, needs_shared

from fedrbn_ray import api
from fedrbn_ray.utils.process_state import torch_threads

TOY = {"backend": "local", "rounds": 3, "users_per_domain": 2, "image_size": 8, "attack_steps": 1}


def test_a_sweep_gives_the_algorithms_numbers_and_never_imports_ray(digits, tmp_path):
    script = "import sys; sys.modules['ray'] = None; import fedrbn_ray.__main__ as m; m._main()"
    (space := tmp_path / "space.yaml").write_text("method: [fedrbn, sfat]")
    flags = ["--space", space, "--data", digits, *TINY, "--backend", "local", "--out", "out"]
    assert not succeed([sys.executable, "-c", script, "tune", *flags], tmp_path).stderr
    check_against_one_process(tmp_path / "out")
    assert manifest(tmp_path / "out")["hardware"]["backend"] == "local"


class Meddles(api.Method):
    def st_loss(self, step):
        signal.signal(signal.SIGUSR1, print)
        return super().st_loss(step) * (random.random() + np.random.rand() + torch.rand(()))


def process_state():
    generators = (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        torch.get_rng_state().tolist(),
    )
    switches = torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled()
    return generators, switches, signal.getsignal(signal.SIGUSR1), dict(os.environ)


def test_the_callers_state_neither_changes_nor_matters(digits, tmp_path):
    api.train(digits, method=Meddles, out=tmp_path / "plain", **TOY)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.no_grad(), torch_threads(2):
            before = process_state()
            api.train(digits, method=Meddles, out=tmp_path / "odd", **TOY)
            assert process_state() == before
    finally:
        torch.set_default_dtype(torch.float32)
    assert len({file.read_bytes() for file in tmp_path.glob("*/last.safetensors")}) == 1


class Moves(api.Method):
    def st_loss(self, step):
        torch.cpu.get_capabilities()["cpu_name"] = "AMD EPYC" if step.round > 1 else "Intel Xeon"
        return super().st_loss(step)


def test_a_trial_that_moves_to_another_model_of_cpu_says_so(digits, tmp_path, monkeypatch):
    cpu = dict(torch.cpu.get_capabilities())
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: cpu)
    api.train(digits, method=Moves, out=tmp_path / "out", **TOY)
    (note,) = set(api.load_run(tmp_path / "out").results["notes"])
    assert "Intel Xeon" in note and "AMD EPYC" in note and "no unbroken run" in note


def test_a_post_mortem_opens_at_the_users_line(digits, tmp_path):
    with pytest.raises(RuntimeError, match=r"KeyError: 'teacher' \(own_code.py, line") as caught:
        api.train(digits, method="own_code:FailsInRound2", out=tmp_path / "out", **TOY)
    frame, _ = [*traceback.walk_tb(caught.value.__traceback__)][-1]
    assert frame.f_code.co_name == "st_loss" and frame.f_locals["step"].round == 2
    assert api.load_run(tmp_path / "out").rounds["round"].tolist() == [1]


def test_a_breakpoint_stops_in_the_real_run_and_q_ends_it(digits, tmp_path):
    argv = command("train", "--data", digits, *TINY, "--backend", "local", "--out", tmp_path / "o")
    argv += ["--method", "own_code:Stops"]
    typed = "p 'IMAGES', step.user.images, step.round\nq\n"
    done = subprocess.run(
        argv, input=typed, capture_output=True, text=True, cwd=ROOT / "tests", timeout=200
    )
    assert "('IMAGES', 17, 3)" in done.stdout and done.returncode == 130


def test_made_up_images_refuse_no_correct_method(digits, tmp_path):
    run = api.train(digits, method="own_code:NeedsRound2", out=tmp_path / "out", **TOY)
    assert len(run.results) == 1


@pytest.mark.parametrize("given", [{"address": "auto"}, {"track": "wandb"}])
def test_what_needs_ray_is_refused(digits, tmp_path, given):
    with pytest.raises(ValueError, match="needs Ray"):
        api.train(digits, out=tmp_path / "out", **TOY | given)
    assert not (tmp_path / "out").exists()


@needs_shared("cases/methods.py")
def test_the_shared_cases(digits, tmp_path, capsys):
    file = SHARED / "cases/methods.py"
    assert len(api.train(digits, method=f"{file}:Remembers", out=tmp_path / "a", **TOY).results)
    with pytest.raises(RuntimeError):
        api.train(digits, method=f"{file}:FailsLater", out=tmp_path / "b", **TOY)
    output = capsys.readouterr().out
    assert "failed: KeyError: 'teacher' (methods.py, line 20)\nTraceback" in output
    assert 'methods.py", line 20, in st_loss\n    step.kept["teacher"]' in output
