"""The paper's f(x; BN): any module with BatchNorm, run with the statistics that a caller names."""

from collections.abc import Iterable, Mapping
from functools import partial
from itertools import chain
from typing import Any, Literal

import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fedrbn_ray._errors import InputError
from fedrbn_ray._models.dual_bn import DualBN, Statistics, bn_layers
from fedrbn_ray._models.folding import Layer, folded_layers

# State travels as NumPy arrays, which leave Ray's object store without a copy.
Arrays = dict[str, NDArray[Any]]

# train: batch statistics, and the running ones move. frozen: running statistics, with the rest
# of the network (dropout) in training mode. eval: running statistics, in evaluation mode.
Mode = Literal["train", "frozen", "eval"]


class Network:
    def __init__(
        self,
        module: nn.Module,
        dual_bn: bool,
        normalize: Layer | None = None,
        device: torch.device | str = "cpu",
    ) -> None:
        # A lazy BN is no BatchNorm yet, and would silently stay single.
        if any(map(is_lazy, chain(module.parameters(), module.buffers()))):
            raise InputError("the model has lazy layers; call it once before returning it")
        layers = bn_layers(module)
        self._dual_bns = [DualBN(layer, dual_bn) for layer in layers.values()]
        self._normalize = normalize
        self._selected: tuple[Statistics, Mode] | None = None
        self.device = torch.device(device)
        self.dtype = next(module.parameters()).dtype
        self.module = module.to(self.device, self.dtype)
        self.parameters = [p for p in module.parameters() if p.requires_grad]
        self.bn_layers = list(layers)
        # Images are laid out as the kernels are, which spares a copy in every pass.
        kernels = [p for p in module.parameters() if p.dim() == 4]
        channels_last = not all(kernel.is_contiguous() for kernel in kernels)
        self.layout = torch.channels_last if channels_last else torch.contiguous_format

    def __call__(self, x: Tensor, bn: Statistics, mode: Mode) -> Tensor:
        return self._run([self.module], bn, mode, x)

    def fixed(self, bn: Statistics) -> Layer:
        """f(·; bn) in evaluation mode, to attack and predict with until the state next changes."""
        self._select(bn, "eval")
        return partial(self._run, folded_layers(self.module), bn, "eval")

    def _select(self, bn: Statistics, mode: Mode) -> None:
        if self._selected != (bn, mode):
            self._selected = (bn, mode)
            self.module.train(mode != "eval")
            for layer in self._dual_bns:
                layer.use(bn, update=mode == "train")

    def _run(self, layers: list[Layer], bn: Statistics, mode: Mode, x: Tensor) -> Tensor:
        self._select(bn, mode)
        if self._normalize:
            x = self._normalize(x)
        for layer in layers:
            x = layer(x)
        return x

    def tensors(self) -> dict[str, Tensor]:
        """All of the network's state, with tied tensors once."""
        return dict(chain(self.module.named_parameters(), self.module.named_buffers()))

    def bn_tensors(self) -> set[str]:
        """The names of everything in a BN layer, scale and shift included."""
        prefixes = tuple(f"{layer}." for layer in self.bn_layers)
        return {name for name in self.tensors() if name.startswith(prefixes)}

    def read(self, names: Iterable[str]) -> Arrays:
        tensors = self.tensors()
        return {name: tensors[name].detach().cpu().numpy().copy() for name in names}

    @torch.no_grad()
    def load(self, state: Mapping[str, Tensor]) -> None:
        """Replaces all of the state, so that nothing passes from one user to the next."""
        for name, tensor in self.tensors().items():
            tensor.copy_(state[name])

    def place(self, arrays: Arrays) -> dict[str, Tensor]:
        return {name: torch.tensor(array, device=self.device) for name, array in arrays.items()}
