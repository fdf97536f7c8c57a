"""Fast paths for the convolutions inside any module, in passes with fixed weights.

The module's own `forward` still runs, and finds them in place of its layers' own. A trace of it
only tells which layers can be replaced.
"""

from collections import Counter
from functools import partial

import torch
from torch import Tensor, fx, nn

from fedrbn_ray.models.kernels.layers import Layer, fixed_conv, foldable, in_order, plain_conv
from fedrbn_ray.models.quirks import Pairs
from fedrbn_ray.utils.errors import InputError


def traced_layers(module: nn.Module) -> Pairs:
    """The convolutions that `fixed_layers` does not reach, and whose weights nothing else touches.
    Each has the BN that alone reads it, or "". Tracing may spoil the module."""
    outer, layers = set(in_order(module)), dict(module.named_modules())
    inner = [name for name, layer in layers.items() if layer not in outer and plain_conv(layer)]
    tracer = fx.Tracer()
    tracer.proxy_buffer_attributes = True  # Or a branch on a buffer would look constant.
    try:
        # Wrapped, so that the optional arguments of its `forward` keep their defaults.
        nodes = list(tracer.trace(nn.Sequential(module.eval())).nodes) if inner else []
    except Exception:  # It branches on its tensors, say.
        return ()
    names = {node: str(node.target).removeprefix("0.") for node in nodes}
    touched = {names[node].rpartition(".")[0] for node in nodes if node.op == "get_attr"}
    calls = {n: names[n] for n in nodes if n.op == "call_module" and names[n] not in touched}
    counts = Counter(calls.values())
    once = {node: name for node, name in calls.items() if counts[name] == 1}
    readers = {
        name: once[reader]
        for node, name in once.items()
        if len(node.users) == 1 and (reader := next(iter(node.users))) in once
        if foldable(layers.get(once[reader]))
    }
    return tuple((name, readers.get(name, "")) for name in inner if name in counts)


class _Folds:
    """Apart from `InnerLayers`, in which a cycle would keep old weights until a collection."""

    def __init__(self) -> None:
        self.unread: dict[str, Tensor] = {}
        self.misread: list[str] = []

    def folded(self, name: str, conv: Layer, input: Tensor) -> Tensor:
        if name in self.unread:
            self.misread.append(name)
        self.unread[name] = output = conv(input)
        return output

    def pass_on(self, name: str, input: Tensor) -> Tensor:
        if self.unread.pop(name, None) is not input:
            self.misread.append(name)
        return input


class InnerLayers:
    """Of a module in evaluation mode, as it is now."""

    @torch.no_grad()
    def __init__(self, module: nn.Module, pairs: Pairs, cpu_kernels: bool) -> None:
        self._forwards: dict[nn.Module, Layer] = {}
        self._folds = _Folds()
        layers = dict(module.named_modules())
        for name, reader in pairs:
            if not plain_conv(conv := layers.get(name)):
                continue
            if reader and foldable(bn := layers.get(reader)):
                self._forwards[conv] = partial(
                    self._folds.folded, name, fixed_conv(conv, bn, cpu_kernels, inner=True)
                )
                self._forwards[bn] = partial(self._folds.pass_on, name)
            elif cpu_kernels:
                self._forwards[conv] = fixed_conv(conv, None, cpu_kernels, inner=True)

    def install(self) -> None:
        self._folds.unread.clear()
        self._folds.misread.clear()
        for layer, forward in self._forwards.items():
            vars(layer)["forward"] = forward

    def remove(self) -> None:
        for layer in self._forwards:
            del vars(layer)["forward"]

    def check(self) -> None:
        """After a forward pass, which may have taken another branch than the trace did."""
        for name in [*self._folds.misread, *self._folds.unread]:
            raise InputError(
                f"the model sends the output of {name} through its BN in only some passes of "
                "evaluation mode, so the two cannot be folded; make that layer a subclass of "
                "nn.Conv2d, which is run as it is"
            )
