"""Copying a module where `copy.deepcopy` alone would fail, or lose something."""

import copy

from torch import Tensor, nn


def copy_module(module: nn.Module) -> nn.Module:
    # The old `weight_norm`, and pruning, keep a computed weight in an attribute.
    attributes = (value for layer in module.modules() for value in vars(layer).values())
    computed = (value for value in attributes if isinstance(value, Tensor) and not value.is_leaf)
    twin = copy.deepcopy(module, {id(tensor): tensor.detach().clone() for tensor in computed})
    for ours, its in zip(module.parameters(), twin.parameters(), strict=True):
        for hook in (ours._backward_hooks or {}).values():
            its.register_hook(hook)
    return twin


def share_state(first: nn.Module, second: nn.Module) -> bool:
    def memory(module: nn.Module) -> set[int]:
        tensors = module.state_dict().values()
        addresses = {t.untyped_storage().data_ptr() for t in tensors if isinstance(t, Tensor)}
        return addresses - {0}

    return bool(memory(first) & memory(second))
