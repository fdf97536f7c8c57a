"""The method in plain PyTorch, shared by the serial loop and the Flower app."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, cross_entropy

from benchmarks.baselines.networks import Net, Settings, State

Share = tuple[Tensor, Tensor]  # Images in [0, 1], and labels.


def pgd(net: Net, x: Tensor, y: Tensor, settings: Settings) -> Tensor:
    epsilon, steps = settings["epsilon"], settings["attack_steps"]
    attacked = (x + torch.empty_like(x).uniform_(-epsilon, epsilon)).clamp(0, 1)
    low, high = (x - epsilon).clamp(0, 1), (x + epsilon).clamp(0, 1)
    net.requires_grad_(False)  # Or BN and the convolutions would keep their inputs for nothing.
    for _ in range(steps):
        attacked.requires_grad_()
        (gradient,) = torch.autograd.grad(cross_entropy(net(attacked), y), attacked)
        attacked = attacked.detach().add(gradient.sign(), alpha=1.25 * epsilon / steps)
        attacked.clamp_(low, high)
    net.requires_grad_(True)
    return attacked


def local_epoch(net: Net, share: Share, at: bool, round_: int, settings: Settings) -> None:
    calibrates = net.dual and round_ > max(settings["warmup_rounds"], 1)
    lambda_ = settings["lambda"] if calibrates else 0
    optimizer = torch.optim.SGD(net.parameters(), settings["lr"], foreach=True)
    for rows in torch.randperm(len(share[1])).split(settings["batch_size"]):
        x, y = share[0][rows], share[1][rows]
        optimizer.zero_grad()
        with torch.set_grad_enabled(at or lambda_ < 1):
            clean = cross_entropy(net.use("clean", True)(x), y)
        if at:
            attacked = pgd(net.use("adv", False), x, y, settings)
            ((clean + cross_entropy(net.use("adv", True)(attacked), y)) / 2).backward()
        else:
            if lambda_ > 0:
                (lambda_ * cross_entropy(net.use("adv", False)(x), y)).backward()
                nn.utils.clip_grad_norm_(net.parameters(), settings["clip_norm"])
            if lambda_ < 1:
                ((1 - lambda_) * clean).backward()
        optimizer.step()


def propagate(bns: Sequence[State], at: Sequence[bool], settings: Settings) -> None:
    sources = [bn for bn, is_at in zip(bns, at, strict=True) if is_at]
    stacked = {name: torch.stack([bn[name] for bn in sources]) for name in sources[0]}
    for bn in (bn for bn, is_at in zip(bns, at, strict=True) if not is_at):
        cosines = [cosine_similarity(stacked[k], bn[k][None]) for k in bn if ".clean_" in k]
        alpha = (torch.stack(cosines).mean(0) / settings["temperature"]).softmax(0)
        bn |= {name: alpha @ stacked[name] for name in bn if ".adv_" in name}


def survives_nearest_classes(net: Net, x: Tensor, y: Tensor, epsilon: float) -> Tensor:
    """The attack behind worst RA, which goes on only with the images that it has not fooled."""
    left = torch.ones_like(y, dtype=torch.bool)
    for target in net(x).scatter(1, y[:, None], -torch.inf).topk(4).indices.T:
        if not left.any():
            break
        attacked, pairs = x[left], torch.stack([target, y], 1)[left]
        low, high = (attacked - epsilon).clamp(0, 1), (attacked + epsilon).clamp(0, 1)
        for size in (2, 2, 1, 1, 0.5, 0.5, 0.25, 0.125):
            lag = net(attacked.requires_grad_()).gather(1, pairs).diff().sum()
            (gradient,) = torch.autograd.grad(lag, attacked)
            attacked = attacked.detach().sub(gradient.sign(), alpha=size * epsilon)
            attacked.clamp_(low, high)
        left[left.clone()] = net(attacked).argmax(1) == y[left]
    return left


def evaluate(net: Net, share: Share, settings: Settings, worst: bool) -> Tensor:
    """RA and SA, and if asked worst RA."""
    net.use("adv", False)
    right = []
    for x, y in zip(share[0].split(128), share[1].split(128), strict=True):
        attacked = pgd(net, x, y, settings)
        with torch.no_grad():
            flags = [net(z).argmax(1) == y for z in (attacked, x)]
        if worst:
            flags.append((left := flags[0] & flags[1]).clone())
            net.requires_grad_(False)
            flags[2][left] = survives_nearest_classes(net, x[left], y[left], settings["epsilon"])
            net.requires_grad_(True)
        right.append(torch.stack(flags))
    return 100 * torch.cat(right, 1).float().mean(1)
