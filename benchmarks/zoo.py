"""Twenty families of classifier, each for two rounds in float64, against a plain PyTorch loop.

python -m benchmarks.zoo [MODEL ...]
"""

import sys
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.baselines.any_model import PlainLoop, largest_difference
from fedrbn_ray.config.request import resolve
from fedrbn_ray.datasets.dataset import Dataset
from fedrbn_ray.datasets.users import User
from fedrbn_ray.experiments.preparing import Models, Prepared
from fedrbn_ray.federated.client import Client
from fedrbn_ray.federated.training import Trainer
from fedrbn_ray.utils.errors import InputError

TOLERANCE = 1e-8
# Each with a side that is about the smallest that it takes.
SIDES = {
    "resnet18": 32,
    "densenet121": 32,
    "mobilenet_v3_small": 32,
    "efficientnet_b0": 32,
    "shufflenet_v2_x0_5": 32,
    "regnet_y_400mf": 32,
    "mnasnet0_5": 32,
    "squeezenet1_1": 32,
    "googlenet": 32,
    "swin_t": 32,
    "timm/convnext_atto": 32,
    "timm/vit_tiny_patch16_224": 32,
    "timm/resmlp_12_224": 32,
    "timm/levit_128s": 64,
    "timm/mobilevit_xxs": 32,
    "timm/ghostnet_050": 32,
    "timm/repvgg_a0": 32,
    "timm/nf_regnet_b0": 32,
    "timm/poolformer_s12": 32,
    "timm/efficientvit_b0": 32,
}
_CLASSES, _IMAGES = "abc", 4


def difference(model: Prepared) -> float:
    """For an AT user and an ST user, whose second round calibrates."""
    build, settings = model.spec.architecture, model.spec.settings
    in_float64: Callable[[], nn.Module] = lambda: build().double()  # noqa: E731
    spec = replace(model.spec, architecture=in_float64, shuffle=False)
    images = np.random.default_rng(0).random((2 * _IMAGES, 3, *[settings.image_size] * 2))
    dataset = Dataset(images, np.arange(len(images)) % len(_CLASSES), (), len(_CLASSES))
    shares = np.arange(len(images)).reshape(2, -1)
    users = [User(k, "", k == 0, rows, rows, rows) for k, rows in enumerate(shares)]
    federation = Trainer(spec, users, Client(dataset))
    state = federation.initial_state()
    for _ in range(settings.rounds):
        state, _ = federation.run_round(state)
    mean, std = (torch.tensor(v, dtype=torch.float64).view(-1, 1, 1) for v in spec.normalization)

    def forward(module: nn.Module, x: Tensor) -> Tensor:
        return torch.as_tensor(module((x - mean) / std))

    return largest_difference(state, PlainLoop(spec.module, forward, settings).run(dataset, users))


def main() -> None:
    torch.set_num_threads(1)
    print("| Model | Side | Check (s) | `fatavg` | `fedrbn` |\n|---|--:|--:|--:|--:|")
    equal = 0
    for name in (names := sys.argv[1:] or list(SIDES)):
        flags = {"model": name, "image_size": SIDES.get(name, 64), "rounds": 2, "lr": 0.001}
        flags |= {
            "warmup_rounds": 1,
            "attack_steps": 2,
            "batch_size": _IMAGES,
            "attack_start": "none",
        }
        models, cells, worst, seconds = Models(_CLASSES), [], 0.0, 0.0
        for method in ("fatavg", "fedrbn"):
            start = time.perf_counter()
            try:
                model = models.prepare(resolve(flags | {"method": method})[1][0])
                seconds += time.perf_counter() - start
                model.check()
            except InputError as error:
                no_bn = "has none" in str(error)
                cells.append("no BN" if no_bn else f"refused: {error}")
                worst = worst if no_bn else np.inf
            else:
                cells.append(f"{(found := difference(model)):.0e}")
                worst = float(np.max([worst, found]))
        equal += worst <= TOLERANCE
        print(
            f"| `{name}` | {flags['image_size']} | {seconds:.1f} | {' | '.join(cells)} |",
            flush=True,
        )
    print(f"\n{equal} of {len(names)} equal the plain loop to {TOLERANCE:g}.")


if __name__ == "__main__":
    main()
