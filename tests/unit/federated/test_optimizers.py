"""The users' optimisers and the server's, against ordinary training loops."""

from functools import partial

import numpy as np
import own_code
import pytest
import safetensors.torch
import torch
from support import make_settings, make_trials, run_rounds, toy_data, toy_net
from torch.nn.functional import cross_entropy
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.testing import assert_close

from fedrbn_ray import api
from fedrbn_ray.datasets.dataset import Domain
from fedrbn_ray.federated.client import Client
from fedrbn_ray.federated.spec import TrialSpec
from fedrbn_ray.federated.training import Trainer
from fedrbn_ray.runs.reader import StoredRun


@pytest.mark.parametrize(("momentum", "decay"), [(0.9, 0.01), (0.5, 0), (0, 0.1), (0, 0)])
def test_one_user_trains_as_an_ordinary_loop_does(momentum, decay, every_fast_path):
    dataset, users = toy_data(sizes=(8,), at=())
    values = {"momentum": momentum, "weight_decay": decay, "lr_schedule": "cosine", "lr": 0.04}
    settings = make_settings(method="fatavg", batch_size=4, rounds=3, local_epochs=2, **values)
    server = Trainer(TrialSpec(settings, toy_net, shuffle=False), users, Client(dataset))
    net, start = toy_net(), server.initial_state().shared
    weights = dict(net.named_parameters())
    for name, weight in weights.items():
        weight.data = torch.tensor(start[name])
    x, y = 2 * torch.tensor(dataset.images[:8]) - 1, torch.tensor(dataset.labels[:8])
    for lr in (0.04, 0.03, 0.01):
        velocity = dict.fromkeys(weights, 0)
        for batch in [slice(4), slice(4, 8)] * 2:
            net.zero_grad()
            cross_entropy(net(x[batch]), y[batch]).backward()
            for name, weight in weights.items():
                velocity[name] = momentum * velocity[name] + weight.grad + decay * weight.data
                weight.data -= lr * velocity[name]
    ours = run_rounds(server, 3).shared
    assert_close({name: torch.tensor(ours[name]) for name in weights}, weights, rtol=0, atol=1e-9)


def test_epochs_multiply_the_cost():
    points = [make_settings(local_epochs=epochs) for epochs in (1, 3)]
    one, three = make_trials(points, [Domain("a", range(100), range(50))], 10)
    assert (three.macs, three.cost.paper_macs) == (3 * one.macs, 3 * one.cost.paper_macs)


OPTIMIZERS = {
    "sgd": (torch.optim.SGD, {"momentum": 0.9}),
    "nesterov": (partial(torch.optim.SGD, nesterov=True), {"momentum": 0.9}),
    "adam": (torch.optim.Adam, {}),
    "adamw": (torch.optim.AdamW, {}),
}
LABELS = np.arange(24) % 3
IMAGES = np.random.default_rng(0).integers(256, size=(24, 3, 8, 8), dtype=np.uint8)
DATA = {"a": {"train": (IMAGES[:16], LABELS[:16]), "test": (IMAGES[16:], LABELS[16:])}}
# One batch an epoch, so that the order does not matter.
TOY = {"image_size": 8, "at_ratio": 0, "val_ratio": 0, "eval_every": 0, "batch_size": 16}
TOY |= {"method": "fatavg", "normalize": "none", "backend": "local", "model": "own_code:in_float64"}


def resumed_run(tmp_path, **values):
    """The plain model that it starts from, and its weights after 2 rounds and 2 more."""
    net = own_code.in_float64(3)
    torch.save(net.state_dict(), tmp_path / "start.pt")
    for rounds in (2, 4):
        more = {"rounds": rounds, "resume": True, "init_from": tmp_path / "start.pt"}
        run = api.train(DATA, out=tmp_path / "run", **TOY | values | more)
    assert StoredRun(run).trials["fatavg_seed=0"]["notices"] == ["continued from round 2"]
    stored = safetensors.torch.load_file(tmp_path / "run/last.safetensors")
    return net, {name: stored[f"shared/{name}"] for name, _ in net.named_parameters()}


def step(net, optimizer, rows):
    optimizer.zero_grad()
    cross_entropy(net(torch.tensor(IMAGES[rows] / 255)), torch.tensor(LABELS[rows])).backward()
    optimizer.step()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimiser_is_torchs_under_a_step_schedule_and_through_a_resume(name, tmp_path):
    kind, options = OPTIMIZERS[name]
    schedule = {"lr": 0.02, "lr_schedule": "step", "lr_milestones": "1,3", "lr_decay": 0.5}
    values = {"optimizer": name, "weight_decay": 0.1, "users_per_domain": 1, "local_epochs": 3}
    net, ours = resumed_run(tmp_path, **schedule | values | options)
    for lr in (0.02, 0.01, 0.01, 0.005):
        optimizer = kind(net.parameters(), lr=lr, weight_decay=0.1, **options)
        for _ in range(3):
            step(net, optimizer, slice(16))
    assert_close(ours, dict(net.named_parameters()), rtol=0, atol=1e-10)


@pytest.mark.parametrize("name", ["momentum", "adam", "yogi"])
def test_a_server_optimiser_follows_its_papers_equations_through_a_resume(name, tmp_path):
    eta, beta1, beta2, tau, shares = 0.3, 0.8, 0.6, 0.01, [range(4), range(4, 16)]
    values = {"server_optimizer": name, "server_lr": eta, "server_momentum": beta1}
    values |= {} if name == "momentum" else {"server_beta2": beta2, "server_tau": tau}
    net, ours = resumed_run(tmp_path, partition=shares, aggregation="uniform", **values)
    x, m, v = parameters_to_vector(net.parameters()).detach(), 0, tau**2
    for _ in range(4):
        delta = 0
        for rows in shares:
            vector_to_parameters(x.clone(), net.parameters())
            step(net, torch.optim.SGD(net.parameters(), 0.1), rows)
            delta += (parameters_to_vector(net.parameters()).detach() - x) / 2
        if name == "momentum":
            m = beta1 * m + delta
            x = x + eta * m
            continue
        m = beta1 * m + (1 - beta1) * delta
        v = v - (1 - beta2) * (v - delta**2 if name == "adam" else delta**2 * (v - delta**2).sign())
        x = x + eta * m / (v.sqrt() + tau)
    assert_close(parameters_to_vector(ours.values()), x, rtol=0, atol=1e-10)
