"""FATAvg and FedRBN for any module, as one would write them in plain PyTorch.

Each user gets a new module and a `state_dict`. Nothing is shuffled, and PGD has no random start.
"""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy

import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, cross_entropy
from torch.nn.modules.batchnorm import _BatchNorm

from fedrbn_ray.config.schema import Settings
from fedrbn_ray.datasets.dataset import Dataset
from fedrbn_ray.datasets.users import User
from fedrbn_ray.federated.state import State
from fedrbn_ray.utils.process_state import seed_globals

Tensors = dict[str, Tensor]
Forward = Callable[[nn.Module, Tensor], Tensor]
_MOMENTS = ("running_mean", "running_var")


class PlainLoop:
    def __init__(
        self, build: Callable[[], nn.Module], forward: Forward, settings: Settings
    ) -> None:
        self._build, self._forward, self._settings = build, forward, settings
        self._dual = settings.method == "fedrbn"

    def run(self, dataset: Dataset, users: Sequence[User]) -> list[Tensors]:
        """Each user's state, with BN_a under the names `adv_mean` and `adv_var`."""
        (module := self._build()).train()
        start = deepcopy(module.state_dict())
        layers = [
            n for n, m in module.named_modules(remove_duplicate=False) if isinstance(m, _BatchNorm)
        ]
        local = tuple(f"{name}." for name in layers) if self._dual else ()
        shared = [n for n, t in start.items() if t.is_floating_point() and not n.startswith(local)]
        states = [deepcopy(start) for _ in users]
        once = [n for n, m in module.named_modules() if isinstance(m, _BatchNorm) and self._dual]
        advs = [
            {f"{n}.{m}": start[f"{n}.{m}"].clone() for n in once for m in _MOMENTS} for _ in users
        ]
        sizes = [len(user.train) for user in users]
        for round_ in range(1, self._settings.rounds + 1):
            for user, state, adv in zip(users, states, advs, strict=True):
                (module := self._build()).train()
                module.load_state_dict(state)
                seed_globals(self._settings.seed, "network", user.id, round_)
                x, y = (torch.tensor(a[user.train]) for a in (dataset.images, dataset.labels))
                self._train(module, adv, x, y, user.at, round_ > self._settings.warmup_rounds)
                state.update(deepcopy(module.state_dict()))
            for name in shared:
                mean = sum(n * each[name] for n, each in zip(sizes, states, strict=True)) / sum(
                    sizes
                )
                for state in states:
                    state[name] = mean
            if self._dual:
                self._propagate(users, states, advs)
        return [
            state | {name.replace(".running_", ".adv_"): t for name, t in adv.items()}
            for state, adv in zip(states, advs, strict=True)
        ]

    def _train(
        self, module: nn.Module, adv: Tensors, xs: Tensor, ys: Tensor, at: bool, calibrate: bool
    ) -> None:
        settings, clean = self._settings, {name: module.get_buffer(name) for name in adv}
        sgd = torch.optim.SGD(module.parameters(), settings.lr, settings.momentum)

        def use(statistics: Tensors, frozen: bool = False) -> None:
            module.train()
            for name, tensor in statistics.items():
                layer, _, moment = name.rpartition(".")
                setattr(module.get_submodule(layer), moment, tensor)
                if frozen:
                    module.get_submodule(layer).training = False

        for x, y in zip(xs.split(settings.batch_size), ys.split(settings.batch_size), strict=True):
            use(clean)
            loss = cross_entropy(self._forward(module, x), y)
            if at:
                use(adv)
                attacked = self._attack(module, x, y)
                module.train()
                loss, other = loss / 2, cross_entropy(self._forward(module, attacked), y) / 2
                if self._dual:  # Apart, so that a checkpointed pass runs again with its own BN.
                    other.backward()
                else:
                    loss = loss + other
            elif self._dual and calibrate:
                use(adv, frozen=True)
                (settings.lambda_ * cross_entropy(self._forward(module, x), y)).backward()
                nn.utils.clip_grad_norm_(module.parameters(), settings.clip_norm)
                loss = (1 - settings.lambda_) * loss
            use(clean)
            loss.backward()
            sgd.step()
            sgd.zero_grad()

    def _attack(self, module: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        epsilon, steps, attacked = self._settings.epsilon, self._settings.attack_steps, x.clone()
        module.eval()
        for _ in range(steps):
            loss = cross_entropy(self._forward(module, attacked.requires_grad_()), y)
            step = 1.25 * epsilon / steps * torch.autograd.grad(loss, attacked)[0].sign()
            attacked = (attacked.detach() + step).clamp(x - epsilon, x + epsilon).clamp(0, 1)
        return attacked

    def _propagate(self, users: Sequence[User], states: list[Tensors], advs: list[Tensors]) -> None:
        sources = [user.id for user in users if user.at]
        for k in (user.id for user in users if not user.at):
            cosines = [
                [cosine_similarity(states[k][n], states[j][n], 0, 1e-300).item() for n in advs[k]]
                for j in sources
            ]
            similarity = torch.tensor(cosines, dtype=torch.float64).mean(1)
            alpha = (similarity / self._settings.temperature).softmax(0)
            advs[k] = {n: alpha @ torch.stack([advs[j][n] for j in sources]) for n in advs[k]}


def largest_difference(ours: State, plain: Sequence[Mapping[str, Tensor]]) -> float:
    """Over all that we keep and a `state_dict` has. Relative, for a tensor that is above 1."""
    differences = []
    for user, theirs in enumerate(plain):
        for name, array in (ours.shared | ours.local[user]).items():
            if (tensor := theirs.get(name.replace(".clean_", ".running_"))) is not None:
                size = tensor.abs().max().clamp(min=1)
                differences.append((torch.tensor(array) - tensor).abs().max() / size)
    return float(torch.stack(differences).max())
