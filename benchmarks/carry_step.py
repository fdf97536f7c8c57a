"""The time of an ST user's training with kept perturbations, against standard training."""

import argparse
from statistics import median

import torch

from fedrbn_ray.backends.machine import keep_freed_memory
from fedrbn_ray.config.request import resolve
from fedrbn_ray.datasets.loading import list_data, load_images
from fedrbn_ray.datasets.users import make_users
from fedrbn_ray.federated.client import Client
from fedrbn_ray.federated.spec import TrialSpec
from fedrbn_ray.federated.training import Trainer

_JOBS = [
    ("fatbn-carry", "small", 28, "none", 640),
    ("fatbn-carry", "small", 32, "crop-flip", 640),
    ("fatbn-carry-view", "small", 32, "crop-flip", 640),
    ("fatbn-carry-view", "small", 32, "flip-rotate", 640),
    ("fatbn-carry", "digit-net", 28, "none", 96),
    ("fatbn-carry-view", "cifar-resnet18", 32, "crop-flip", 32),
]


def ratios(name: str, model: str, side: int, augment: str, images: int, turns: int) -> list[float]:
    """Of the time in local epochs, round by round in turns."""
    dataset = load_images(list_data("builtin"), side)
    flags = {"model": model, "image_size": side, "augment": augment, "max_train": images}
    flags |= {"at_ratio": 0, "users_per_domain": 1, "unseen_domains": 4, "lr": 0.01}
    sides = []
    for method in ("fatbn", name):
        (settings,) = resolve(flags | {"method": method})[1]
        spec, users = TrialSpec.of(settings, 10), make_users(dataset.domains, settings)
        sides.append(Trainer(spec, users, Client(dataset)))
    states, found = [side.initial_state() for side in sides], []
    for _ in range(1 + turns):
        (first, standard), (second, ours) = map(Trainer.run_round, sides, states)
        states = [first, second]
        found.append(ours.epoch_seconds / standard.epoch_seconds)
    return found[1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=15)
    turns = parser.parse_args().turns
    torch.set_num_threads(1)
    keep_freed_memory()
    for job in _JOBS:
        found = ratios(*job, turns)
        spread = f"{min(found):.2f} to {max(found):.2f}"
        print(f"{job[0]}, {job[1]}, {job[3]}: {median(found):.2f} ({spread})")


if __name__ == "__main__":
    main()
