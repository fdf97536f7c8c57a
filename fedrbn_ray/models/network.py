"""The paper's f(x; BN): any module with BatchNorm, run with the statistics that a caller names."""

import copy
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import chain
from typing import Literal, get_args

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fedrbn_ray.models.arrays import Arrays
from fedrbn_ray.models.dual_bn import DualBN, Statistics, bn_layers
from fedrbn_ray.models.kernels.gradient import Gradient
from fedrbn_ray.models.kernels.layers import Layer, fixed_layers, training_layers
from fedrbn_ray.utils.errors import InputError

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
        fast: bool = True,
    ) -> None:
        """Without `fast`, the module runs as it is. That is what the fast paths are tested on."""
        # A lazy BN is no BatchNorm yet, and would silently stay single.
        if any(map(is_lazy, chain(module.parameters(), module.buffers()))):
            raise InputError("the model has lazy layers; call it once before returning it")
        layers = bn_layers(module)
        self._dual_bns = [DualBN(layer, dual_bn) for layer in layers.values()]
        self._normalize = normalize
        self._selected: tuple[Statistics, Mode] | None = None
        self.device = torch.device(device)
        self.dtype = next(module.parameters()).dtype
        self._module = module.to(self.device, self.dtype)
        self._trainable = [p for p in module.parameters() if p.requires_grad]
        self._gradient = Gradient(self._trainable)
        self.bn_layers = list(layers)

        # The images of each kind of pass so far: "forward", "backward", and "attack" for a
        # backward pass without weight gradients.
        self.passes: Counter[str] = Counter()
        self._bf16, self._fast, self.exposed = False, fast, False
        self._layers = training_layers(module, self._gradient)
        # Images are laid out as the kernels are, which spares a copy in every pass.
        kernels = [p for p in module.parameters() if p.dim() == 4]
        channels_last = not all(kernel.is_contiguous() for kernel in kernels)
        self.layout = torch.channels_last if channels_last else torch.contiguous_format

    def __call__(self, x: Tensor, bn: Statistics = "clean", mode: Mode = "train") -> Tensor:
        layers: Sequence[Layer] = self._layers if self._cpu_kernels else [self._module]
        return self._counted("backward", partial(self._run, layers, bn, mode), x)

    def fixed(self, bn: Statistics) -> Layer:
        """f(·; bn) in evaluation mode, to attack and predict with until the state next changes."""
        self._select(bn, "eval")
        layers: Sequence[Layer] = [self._module]
        if self._fast:
            layers = fixed_layers(self._module, self._cpu_kernels)
        return partial(self._counted, "attack", partial(self._run_fixed, layers, bn))

    def snapshot(self, bn: Statistics = "clean") -> Layer:
        """The same, but of a copy, which stays as the network is now."""
        self._select(bn, "eval")
        frozen = copy.deepcopy(self._module).requires_grad_(False)
        return partial(self._counted, "attack", partial(self._apply, [frozen]))

    def plain(self, bn: Statistics) -> Layer:
        """f(·; bn) in evaluation mode, without any fast path."""
        return partial(self._run, [self._module], bn, "eval")

    def use_precision(self, precision: str) -> None:
        self._bf16 = precision == "bf16"
        # cuDNN would use TF32 unasked. The switches are the whole process's.
        torch.backends.cudnn.allow_tf32 = precision == "tf32"
        torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"

    def clip_gradient(self, limit: float) -> None:
        """Limits the L2 norm, over all parameters, of the gradient so far."""
        self._gradient.clip(limit)

    def descend(self, lr: float) -> None:
        """One step of plain SGD, which uses the gradient up."""
        self._gradient.descend(lr)

    @property
    def module(self) -> nn.Module:
        """Whoever asks may hook or change it, so from now on it runs as it is, for one user."""
        self.form_gradients()
        self._selected, self.exposed = None, True
        return self._module

    @property
    def parameters(self) -> dict[str, nn.Parameter]:
        """Those that train."""
        self.form_gradients()
        return {name: p for name, p in self._module.named_parameters() if p.requires_grad}

    def form_gradients(self) -> None:
        """From here to the next `load`, every `.grad` is whole."""
        self._gradient.stop_factoring()

    @property
    def _cpu_kernels(self) -> bool:
        """cuDNN has its own DFT, and bf16 has too few bits for ours."""
        return self._fast and self.device.type == "cpu" and not (self._bf16 or self.exposed)

    def _select(self, bn: Statistics, mode: Mode) -> None:
        if self._selected != (bn, mode):
            if bn not in get_args(Statistics) or mode not in get_args(Mode):
                raise InputError(
                    f"expected a BN of {get_args(Statistics)} and a mode of {get_args(Mode)}, "
                    f"not {bn!r} and {mode!r}"
                )
            self._selected = (bn, mode)
            self._module.train(mode != "eval")
            for layer in self._dual_bns:
                layer.use(bn, update=mode == "train")

    def _counted(self, backward: str, f: Layer, x: Tensor) -> Tensor:
        images, logits = len(x), f(x)
        self.passes["forward"] += images
        if logits.requires_grad:
            logits.register_hook(lambda _: self.passes.update({backward: images}))
        return logits

    def _run(self, layers: Sequence[Layer], bn: Statistics, mode: Mode, x: Tensor) -> Tensor:
        self._select(bn, mode)
        return self._apply(layers, x)

    def _run_fixed(self, layers: Sequence[Layer], bn: Statistics, x: Tensor) -> Tensor:
        """Out of the weights' reach, or an attack that calls `backward` would train them."""
        trained = [parameter for parameter in self._trainable if parameter.requires_grad]
        for parameter in trained:
            parameter.requires_grad = False
        try:
            return self._run(layers, bn, "eval", x)
        finally:
            for parameter in trained:
                parameter.requires_grad = True

    def _apply(self, layers: Sequence[Layer], x: Tensor) -> Tensor:
        if self._normalize:
            x = self._normalize(x)
        # Images, the attack's steps, weights and losses all keep their own type.
        with torch.autocast(self.device.type, torch.bfloat16) if self._bf16 else nullcontext():
            for layer in layers:
                x = layer(x)
        if not isinstance(x, Tensor):
            raise InputError(f"a model must return its logits alone, not a {type(x).__name__}")
        return x.to(self.dtype)

    def tensors(self) -> dict[str, Tensor]:
        """All of the network's state, with tied tensors once, and without gradients."""
        state = chain(self._module.named_parameters(), self._module.named_buffers())
        return {name: tensor.detach() for name, tensor in state}

    def bn_tensors(self) -> set[str]:
        """The names of everything in a BN layer, scale and shift included."""
        prefixes = tuple(f"{layer}." for layer in self.bn_layers)
        return {name for name in self.tensors() if name.startswith(prefixes)}

    def read(self, names: Iterable[str]) -> Arrays:
        tensors = self.tensors()
        return {name: tensors[name].cpu().numpy().copy() for name in names}

    def load(self, state: Mapping[str, Tensor]) -> None:
        """Replaces all of the state, so that nothing passes from one user to the next."""
        self._gradient.reset()
        self.passes.clear()
        for parameter in self._trainable:  # A hook may have frozen or hooked it.
            parameter.requires_grad = True
            for hooks in (parameter._backward_hooks, parameter._post_accumulate_grad_hooks):
                (hooks or {}).clear()
        for name, tensor in self.tensors().items():
            tensor.copy_(state[name])

    def place(self, arrays: Arrays) -> dict[str, Tensor]:
        return {name: torch.tensor(array, device=self.device) for name, array in arrays.items()}
