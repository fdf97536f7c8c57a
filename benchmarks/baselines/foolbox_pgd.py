"""Foolbox's PGD with restarts on each user's model, with a thread on every core.

python -m benchmarks.baselines.foolbox_pgd JOB OUTCOME THREADS
"""

import json
import sys
from pathlib import Path
from statistics import fmean

import torch
from foolbox.attacks.projected_gradient_descent import LinfProjectedGradientDescentAttack as PGD
from foolbox.models.pytorch import PyTorchModel

from benchmarks.baselines.job import DEVICE

if __name__ == "__main__":
    torch.backends.cudnn.allow_tf32 = False
    torch.set_num_threads(int(sys.argv[3]))
    torch.manual_seed(0)
    users, epsilon, steps, restarts = torch.load(sys.argv[1], DEVICE, weights_only=False)
    attack = PGD(rel_stepsize=2.5 / steps, steps=steps).repeat(restarts)
    scores = []
    for module, images, labels in users:
        module.requires_grad_(False).to(memory_format=torch.channels_last)
        model = PyTorchModel(module, (0, 1), DEVICE)
        x = images.contiguous(memory_format=torch.channels_last)
        fooled = attack(model, x, labels, epsilons=epsilon)[2]
        right = ~fooled, model(x).argmax(1) == labels
        scores.append([100 * each.float().mean().item() for each in right])
    means = [fmean(each) for each in zip(*scores, strict=True)]
    Path(sys.argv[2]).write_text(json.dumps([means]))
