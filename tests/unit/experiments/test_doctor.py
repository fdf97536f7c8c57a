"""`fedrbn doctor` must fail where a machine is wrong. Its run under Ray is an integration test."""

from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

from fedrbn_ray import doctor as command
from fedrbn_ray.backends import self_test
from fedrbn_ray.backends.sizing import Node, room_for
from fedrbn_ray.config.launch import Launch
from fedrbn_ray.experiments import doctor
from fedrbn_ray.federated.spec import TrialSpec


@pytest.fixture
def untimed(monkeypatch):
    monkeypatch.setattr(doctor, "timed_job", lambda _: self_test.Timed({"w": np.ones(1)}, 5))


def test_a_sound_machine_passes(untimed, capsys):
    assert command._run(["--backend", "local"])
    out = capsys.readouterr().out
    assert "cpu of this machine differs by" in out and "were not compared" in out


def test_a_device_that_computes_coarsely_fails(untimed, monkeypatch, capsys):
    def inputs(spec, images, f):
        return exact(spec, images if f.dtype.itemsize == 8 else images // 2 * 2, f)

    exact = TrialSpec.inputs
    monkeypatch.setattr(TrialSpec, "inputs", inputs)
    assert not command._run(["--backend", "local"])
    assert "FAILED: cpu of this machine differs by" in capsys.readouterr().out


def test_other_bits_fail_and_the_fewest_nearly_fastest_actors_are_best(monkeypatch):
    def timed(actors):
        weight = np.nextafter(1.0, 2) if actors == 8 else 1.0
        return self_test.Timed({"w": np.array(weight)}, {1: 100, 2: 197, 4: 200, 8: 150}[actors])

    monkeypatch.setattr(doctor, "timed_job", timed)
    backend = SimpleNamespace(nodes=[Node(4, 1)], clients=lambda s, _: nullcontext(s.actors))
    *_, same, other, best = doctor._actors(backend, Launch())
    assert same == ("4 actor(s) on one GPU: 200 images a second, with the same bits", True)
    assert other == ("8 actor(s) on one GPU: 150 images a second, with other bits", False)
    assert best == ("Best: 2 actor(s) a GPU, or --gpus-per-actor 0.5", True)


@pytest.mark.parametrize(
    "nodes", [[Node(1, 0)], [Node(64, 0)], [Node(3, 1)], [Node(0, 0), Node(8, 0), Node(2, 4)]]
)
def test_any_machine_has_room_for_two_numbers_of_actors_with_one_thread(nodes):
    ways = doctor._sizings(nodes)
    assert len(ways) > 1 and all(w.threads == 1 and w.actors <= room_for(w, nodes) for w in ways)
