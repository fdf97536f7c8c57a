"""timm's published ResNet-18 against the same network from scratch, on a folder of photos.

python -m benchmarks.fine_tuning FOLDER [OUT]
"""

import sys

import timm
import torch

from fedrbn_ray import api
from fedrbn_ray.config.request import resolve
from fedrbn_ray.datasets.loading import list_data, load_images
from fedrbn_ray.datasets.users import make_users
from fedrbn_ray.experiments.preparing import Models
from fedrbn_ray.federated.training import initial_state

NAME = "resnet18.a1_in1k"
SETTINGS = {"model": f"timm/{NAME}", "image_size": 64, "rounds": 4, "lr": 0.02, "momentum": 0.9}
SETTINGS |= {"users_per_domain": 2, "at_ratio": 0.5, "at_domains": 1, "warmup_rounds": 1}
SETTINGS |= {"max_train": 200, "max_test": 100, "eval_every": 0, "epsilon": "2/255"}


def logits_differ_by(folder: str) -> float:
    """Before training, under BN_a, with ImageNet's head in place."""
    _, (settings,) = resolve(SETTINGS | {"init_from": "pretrained"})
    dataset = load_images(list_data(folder), settings.image_size)
    users, x = make_users(dataset.domains, settings), torch.tensor(dataset.images[:32]) / 255
    model = Models([*map(str, range(1000))]).prepare(settings)
    f, state = model.spec.network(), initial_state(model.spec, users, model.start)[0]
    f.load(f.place(state.shared | state.local[0]))
    theirs, about = timm.create_model(NAME, pretrained=True), timm.get_pretrained_cfg(NAME)
    assert about
    mean, std = (torch.tensor(each).view(3, 1, 1) for each in (about.mean, about.std))
    with torch.no_grad():
        return float((f.plain("adv")(x) - theirs.eval()((x - mean) / std)).abs().max())


def main(folder: str, out: str | None = None) -> None:
    difference = logits_differ_by(folder)
    space = SETTINGS | {"init_from": ["pretrained", "none"]}
    run = api.sweep(space, folder, out=out)
    print(f"Before training, the logits differ from timm's by {difference:g} at most.")
    print(run.results[["init_from", "sa", "ra"]].to_string(index=False))


if __name__ == "__main__":
    main(*sys.argv[1:])
