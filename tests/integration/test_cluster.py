"""Two Ray nodes on this machine's loopback."""

import re
import sys
from contextlib import closing, contextmanager

import pytest
from processes import TINY, Running, command, manifest, succeed
from reference import check_against_one_process
from support import ROOT

from benchmarks.stand_ins import LOOPBACK, Cluster, kill_family

MINE = """
import os
from torch import nn
from fedrbn_ray.api import FedRBN

os.remove(__file__)

class Mine(FedRBN):
    beta: float = 1

    def at_loss(self, step):
        return self.beta * super().at_loss(step)

def net(num_classes):
    return nn.Sequential(nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(3 * 28 * 28, num_classes))
"""


@contextmanager
def two_nodes():
    """Yields the address, and the second node."""
    with closing(Cluster()) as cluster:
        yield cluster.address, cluster.add_node()


def actor_nodes(out):
    return [{actor["node"] for actor in t["actors"]} for t in manifest(out)["trials"].values()]


@pytest.mark.slow
def test_doctor_checks_every_node_and_two_numbers_of_actors(tmp_path):
    with two_nodes() as (address, _):
        out = succeed(command("doctor", "--address", address), tmp_path, **LOOPBACK).stdout
    assert len(set(re.findall(r"^cpu of node (.*) differs by", out, re.MULTILINE))) == 2
    assert re.search(r"^2 actor\(s\) on the CPU: .* the same bits$", out, re.MULTILINE)


@pytest.mark.slow
def test_two_nodes_and_then_one_give_the_same_bits(digits, tmp_path, monkeypatch):
    flags = ["--data", "digits", *TINY, "--users-per-domain", 3, "--max-train", 30]
    flags += ["--image-size", 28]
    with two_nodes() as (address, second):
        # As `ray job submit` starts it.
        job = {"RAY_ADDRESS": address, "RAY_JOB_CONFIG_JSON_ENV_VAR": "{}", **LOOPBACK}
        # No node but the command's has the user's files.
        (tmp_path / "mine.py").write_text(MINE)
        own = ["--model", "mine:net", "--method", "mine:Mine", "--method.beta", 2]
        succeed(command("train", *flags, *own, "--out", "whole"), tmp_path, **job)
        (tmp_path / "mine.py").write_text(MINE)
        monkeypatch.syspath_prepend(tmp_path)
        assert [len(nodes) for nodes in actor_nodes(tmp_path / "whole")] == [2]
        check_against_one_process(tmp_path / "whole", digits)

        (tmp_path / "space.yaml").write_text("lambda: [0.5, 1]")
        flags += ["--space", "space.yaml", "--rounds", 30, "--eval-every", 9, "--actors", 2]
        out = tmp_path / "broken"
        argv = command("tune", *flags, "--address", address, "--out", "broken")
        with Running(argv, out, tmp_path, **LOOPBACK) as sweep:
            sweep.advance(4)
            kill_family(second)
            output, status = sweep.end()
    assert status == 0 and "died" in output, output
    assert [len(nodes) for nodes in actor_nodes(out)] == [1, 1]
    check_against_one_process(out, digits)


@pytest.mark.slow
def test_a_run_waits_for_its_first_node_and_grows_with_the_second_up_to_its_cap(digits, tmp_path):
    flags = ["--data", digits, *TINY, "--at-ratio", 1, "--rounds", 110, "--eval-every", 50]
    flags += ["--cpus-per-actor", 0.5, "--max-actors", 3, "--out", out := tmp_path / "out"]
    with closing(Cluster(head_cpus=0)) as cluster:
        argv = command("train", *flags, "--address", cluster.address)
        plan = succeed([*argv, "--dry-run"], **LOOPBACK).stdout
        assert "have 0 CPUs and 0 GPUs; the run asks for up to 3 actors" in plan
        with Running(argv, out, **LOOPBACK) as training:
            assert "Waiting up to 10 minutes for a node" in training.process.stdout.readline()
            cluster.add_node()
            training.advance(1)
            cluster.add_node()
            output, status = training.end()
    assert status == 0 and "now has 2 node(s) with CPUs" in output, output
    (trial,) = manifest(out)["trials"].values()
    assert len(trial["actors"]) == 3 and [len(nodes) for nodes in actor_nodes(out)] == [2]
    check_against_one_process(out)


TRAFFIC = """
import sys
from benchmarks.traffic import *

_, (settings,) = resolve({"data": sys.argv[2], "users_per_domain": 6, "attack_steps": 1})
dataset = load_images(list_data(settings.data), 28)
with join(sys.argv[1]):
    for actors in (2, 4):
        taken, mean = one_round(dataset, *calibrating_round(settings, dataset), actors)
        print(taken, hash(tuple(float(x) for array in mean.values() for x in array.flat)))
"""


@pytest.mark.slow
def test_more_actors_send_the_driver_no_more_bytes(digits):
    with two_nodes() as (address, _):
        done = succeed([sys.executable, "-c", TRAFFIC, address, digits], ROOT, **LOOPBACK)
    few, bits, many, other_bits = map(int, done.stdout.split())
    assert many < 1.02 * few and bits == other_bits


LOST_SUMS = """
import sys, psutil
from benchmarks.traffic import *
from benchmarks.stand_ins import kill_family
from fedrbn_ray.federated.client import Client

_, (settings,) = resolve({"data": sys.argv[2], "users_per_domain": 6, "attack_steps": 1})
dataset = load_images(list_data(settings.data), 28)
broadcast, tasks = calibrating_round(settings, dataset)
collect, victims = ActorPool._collect, [psutil.Process(int(sys.argv[3]))]

def after_a_loss(pool, parts, round_):
    while victims:
        kill_family(victims.pop())
    return collect(pool, parts, round_)

ActorPool._collect = after_a_loss
with join(sys.argv[1]):
    mean = one_round(dataset, broadcast, tasks, 4)[1]
whole = weighted_mean(broadcast.shared, [Client(dataset).train(broadcast, tasks)[0].partial_sum])
print("same:", all((mean[name] == whole[name]).all() for name in whole))
"""


@pytest.mark.slow
def test_the_users_of_a_node_that_is_lost_with_its_sums_train_again(digits):
    with two_nodes() as (address, second):
        argv = [sys.executable, "-c", LOST_SUMS, address, digits, str(second.pid)]
        output = succeed(argv, ROOT, OMP_NUM_THREADS="1", **LOOPBACK).stdout
    assert "a node was lost with its sums" in output and "same: True" in output
