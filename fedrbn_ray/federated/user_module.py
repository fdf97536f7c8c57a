"""One user's model as an ordinary network with one BN, from images in [0, 1] to logits."""

from collections import OrderedDict
from collections.abc import Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from fedrbn_ray.federated.spec import TrialSpec
from fedrbn_ray.models.arrays import Arrays, to_tensors
from fedrbn_ray.models.copying import copy_module
from fedrbn_ray.models.dual_bn import Statistics, bn_layers
from fedrbn_ray.models.interface import Preprocess, dtype_of, logits_key


class _Part(nn.Module):
    """The logits in a model's output, by a key that is fixed so that it can be traced."""

    def __init__(self, key: Any, is_attribute: bool) -> None:
        super().__init__()
        self._key, self._is_attribute = key, is_attribute

    def forward(self, output: Any) -> Any:
        return getattr(output, self._key) if self._is_attribute else output[self._key]


class _InPairs(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, x: Tensor) -> Any:
        return self.network(torch.cat([x, x[:1]]))[:-1]


def plain_module(spec: TrialSpec, arrays: Arrays, bn: Statistics) -> nn.Module:
    module = spec.module()
    module.train()
    state = to_tensors(arrays)
    with torch.no_grad():
        for name, tensor in chain(module.named_parameters(), module.named_buffers()):
            if name in state:
                tensor.copy_(state[name])
    for name, layer in bn_layers(module).items():
        if f"{name}.{bn}_mean" in state:
            layer.running_mean = state[f"{name}.{bn}_mean"]
            layer.running_var = state[f"{name}.{bn}_var"]
    if spec.quirks.plain:
        module.load_state_dict(module.state_dict())
    module.eval()  # The wrapper's `eval` would only call its `train`.
    dtype, side = dtype_of(module), spec.settings.image_size
    preprocess = Preprocess(spec.normalization, spec.quirks.grey).to(dtype)
    layers = OrderedDict[str, nn.Module](normalize=preprocess, network=module)
    if spec.normalization.name == "none" and not spec.quirks.grey:
        del layers["normalize"]
    with torch.no_grad():
        output = copy_module(module)(preprocess(torch.zeros(2, 3, side, side, dtype=dtype)))
    if not isinstance(output, Tensor):
        key = logits_key(output, (2, spec.num_classes))
        layers["logits"] = _Part(key, isinstance(key, str) and not isinstance(output, Mapping))
    network = nn.Sequential(layers).to(memory_format=torch.contiguous_format)
    return (_InPairs(network) if spec.quirks.pairs else network).eval()
