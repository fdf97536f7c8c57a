"""Momentum, weight decay, the schedule and local epochs, against an ordinary training loop."""

import pytest
import torch
from support import make_settings, make_trials, run_rounds, toy_data, toy_net
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

from fedrbn_ray.datasets.dataset import Domain
from fedrbn_ray.federated.client import Client
from fedrbn_ray.federated.federation import Federation
from fedrbn_ray.federated.spec import TrialSpec


@pytest.mark.parametrize(("momentum", "decay"), [(0.9, 0.01), (0.5, 0), (0, 0.1), (0, 0)])
def test_one_user_trains_as_an_ordinary_loop_does(momentum, decay, every_fast_path):
    dataset, users = toy_data(sizes=(8,), at=())
    values = {"momentum": momentum, "weight_decay": decay, "lr_schedule": "cosine", "lr": 0.04}
    settings = make_settings(method="fatavg", batch_size=4, rounds=3, local_epochs=2, **values)
    server = Federation(TrialSpec(settings, toy_net, shuffle=False), users, Client(dataset))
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
    assert (three.macs, three.paper_macs) == (3 * one.macs, 3 * one.paper_macs)
