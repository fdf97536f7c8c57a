"""Small federations for the tests."""

from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from fedrbn_ray._data.dataset import Dataset
from fedrbn_ray._data.loading import list_data, load_images
from fedrbn_ray._data.users import User
from fedrbn_ray._federation.client import Client
from fedrbn_ray._federation.recipe import Recipe
from fedrbn_ray._federation.server import Server
from fedrbn_ray._federation.trials import Planner
from fedrbn_ray._methods.base import Step, UserInfo
from fedrbn_ray._settings.resolve import resolve

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"


def needs_shared(name):
    return pytest.mark.skipif(not (SHARED / name).exists(), reason=f"no ../shared/{name}")


def make_settings(**values):
    _, (settings,) = resolve({key.rstrip("_"): value for key, value in values.items()})
    return settings


def make_trials(points, domains, num_classes, labels=None):
    return Planner(domains, num_classes, labels).plan(points)


def make_step(f, x, y, attack, at, calibrate=True, received=None, kept=None, counts=(1, 1, 1)):
    user, kept = UserInfo(0, "d", at, sum(counts), {}), {} if kept is None else kept
    return Step(f, x, y, 1, user, torch.tensor(counts), calibrate, received or {}, kept, attack)


def load_dataset(data, image_size=28):
    return load_images(list_data(str(data)), image_size)


def toy_net():
    return nn.Sequential(
        OrderedDict(
            conv1=nn.Conv2d(3, 4, 3, padding=1),
            bn1=nn.BatchNorm2d(4),
            relu1=nn.ReLU(),
            pool1=nn.MaxPool2d(2),
            conv2=nn.Conv2d(4, 6, 3, padding=1),
            bn2=nn.BatchNorm2d(6),
            relu2=nn.ReLU(),
            pool2=nn.MaxPool2d(2),
            flatten=nn.Flatten(),
            fc1=nn.Linear(24, 8),
            bn3=nn.BatchNorm1d(8),
            relu3=nn.ReLU(),
            fc2=nn.Linear(8, 3),
        )
    ).double()


def toy_data(sizes=(8, 12, 6, 10), at=(0, 2), held_out=5):
    """Random images whose brightness differs by user."""
    rng = np.random.default_rng(0)
    users, images, start = [], [], 0
    for user, size in enumerate(sizes):
        rows = np.arange(start, start + size + 2 * held_out)
        users.append(User(user, f"d{user}", user in at, *np.split(rows, [size, size + held_out])))
        images.append(rng.random((len(rows), 3, 8, 8)) ** (1 + user))
        start += len(rows)
    return Dataset(np.concatenate(images), rng.integers(3, size=start), (), 3), users


def toy_server(data=None, architecture=toy_net, clients=Client, fast=True, **values):
    dataset, users = data or toy_data()
    settings = make_settings(**{"batch_size": 4, "warmup_rounds": 1, "attack_steps": 2} | values)
    return Server(Recipe(settings, architecture, fast=fast), users, clients(dataset))


def run_rounds(server, rounds):
    state = server.initial_state()
    for _ in range(rounds):
        state, _ = server.run_round(state)
    return state


def flat(state):
    owners = {"shared": state.shared} | state.local
    return {(owner, name): a for owner, arrays in owners.items() for name, a in arrays.items()}


def same(first, second):
    """Whether two dictionaries hold the same arrays, bit for bit."""
    return first.keys() == second.keys() and all(
        first[key].tobytes() == second[key].tobytes() for key in first
    )
