"""The networks and the method in plain PyTorch, shared by the serial loop and the Flower app."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import batch_norm, cosine_similarity, cross_entropy

State = dict[str, Tensor]
Settings = dict[str, Any]
Share = tuple[Tensor, Tensor]  # Images in [0, 1], and labels.


class DualBN(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))
        for name in ("clean", "adv"):
            self.register_buffer(f"{name}_mean", torch.zeros(channels))
            self.register_buffer(f"{name}_var", torch.ones(channels))
        self.statistics = "clean"

    def forward(self, x: Tensor) -> Tensor:
        mean, var = (getattr(self, f"{self.statistics}_{moment}") for moment in ("mean", "var"))
        return batch_norm(x, mean, var, self.weight, self.bias, self.training)


class Net(nn.Module):
    """For 28×28 images of ten classes."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.dual = settings["method"] == "fedrbn"
        if settings["model"] == "digit-net":
            convolutions = [(3, 64, 5, 1, 2), (64, 64, 5, 1, 2), (64, 128, 5, 1, 2)]
            pools, widths = 2, [6272, 2048, 512, 10]
        else:
            convolutions = [(3, 16, 4, 2, 0), (16, 32, 3, 2, 0), (32, 64, 3, 2, 1)]
            pools, widths = 0, [576, 128, 10]
        layers: OrderedDict[str, nn.Module] = OrderedDict()
        for n, shape in enumerate(convolutions, 1):
            layers[f"conv{n}"] = nn.Conv2d(*shape)
            layers |= {f"bn{n}": DualBN(shape[1]), f"relu{n}": nn.ReLU(inplace=True)}
            if n <= pools:
                layers[f"pool{n}"] = nn.MaxPool2d(2)
        layers["flatten"] = nn.Flatten()
        for n in range(1, len(widths)):
            layers[f"fc{n}"] = nn.Linear(widths[n - 1], widths[n])
            if n < len(widths) - 1:
                layers |= {f"bn{n + 3}": DualBN(widths[n]), f"relu{n + 3}": nn.ReLU(inplace=True)}
        self.layers = nn.Sequential(layers).to(memory_format=torch.channels_last)

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.layers((x - 0.5) / 0.5)
        return logits

    def use(self, statistics: str, training: bool) -> "Net":
        for layer in self.layers:
            if isinstance(layer, DualBN):
                layer.statistics = statistics if self.dual else "clean"
        return self.train(training)

    def shared(self) -> State:
        return {k: v for k, v in self.layers.state_dict().items() if not k.startswith("bn")}

    def bn(self) -> State:
        return {k: v.clone() for k, v in self.layers.state_dict().items() if k.startswith("bn")}


def pgd(net: Net, x: Tensor, y: Tensor, settings: Settings) -> Tensor:
    epsilon, steps = settings["epsilon"], settings["attack_steps"]
    attacked = (x + torch.empty_like(x).uniform_(-epsilon, epsilon)).clamp(0, 1)
    for _ in range(steps):
        attacked.requires_grad_()
        (gradient,) = torch.autograd.grad(cross_entropy(net(attacked), y), attacked)
        attacked = attacked.detach() + 1.25 * epsilon / steps * gradient.sign()
        attacked = attacked.clamp(x - epsilon, x + epsilon).clamp(0, 1)
    return attacked


def local_epoch(net: Net, share: Share, at: bool, round_: int, settings: Settings) -> None:
    calibrates = net.dual and round_ > max(settings["warmup_rounds"], 1)
    lambda_ = settings["lambda"] if calibrates else 0
    optimizer = torch.optim.SGD(net.parameters(), settings["lr"])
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


def evaluate(net: Net, share: Share, settings: Settings) -> Tensor:
    """RA and SA."""
    net.use("adv", False)
    right = []
    for x, y in zip(share[0].split(128), share[1].split(128), strict=True):
        attacked = pgd(net, x, y, settings)
        with torch.no_grad():
            right.append(torch.stack([net(z).argmax(1) == y for z in (attacked, x)]))
    return 100 * torch.cat(right, 1).float().mean(1)
