"""Before a run, a model goes through a few steps, a swap of users and an evaluation: as we do it,
and as plain PyTorch does. If the two differ, it gets the plain way, or is refused."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import get_total_norm

from fedrbn_ray.attacks.masking import has_gradient
from fedrbn_ray.attacks.objectives import input_gradient
from fedrbn_ray.federated.initial_weights import CLEAN, plain_name
from fedrbn_ray.federated.spec import TrialSpec
from fedrbn_ray.models.arrays import Tensors
from fedrbn_ray.models.dual_bn import bn_layers
from fedrbn_ray.models.interface import Preprocess, dtype_of, logits_of
from fedrbn_ray.models.kernels.inner_layers import traced_layers
from fedrbn_ray.models.kernels.layers import Layer, in_order
from fedrbn_ray.models.network import Network
from fedrbn_ray.models.quirks import ModelQuirks, Pairs
from fedrbn_ray.utils.errors import InputError
from fedrbn_ray.utils.process_state import seed_globals
from fedrbn_ray.utils.text import listed
from fedrbn_ray.utils.tracebacks import user_code

_STEP = 0.1  # The length of each, whatever the gradient's.
_OF_ANY_MODULE = vars(nn.Module()).keys()


class Verdict(NamedTuple):
    quirks: ModelQuirks
    counters: list[str]  # Attributes that change at every step.
    frozen_bn: list[str]  # Layers whose statistics training leaves alone.
    flat: bool  # The gradient at the images is 0.
    dual_bn_fault: str | None


@dataclass
class _Record:
    """What a loop computed, each with the size that an error in it is measured against."""

    seen: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def add(self, what: str, values: Tensor) -> None:
        self.seen[what] = values.detach(), values.detach().abs().max()

    def add_changes(self, when: str, before: Tensors, after: Mapping[str, Tensor]) -> None:
        for name in (name for name in after if name in before):
            old = before[name].double()
            if after[name].shape == old.shape:
                change = after[name].detach().double() - old
                moments = torch.stack([change.mean(), change.abs().mean()])
                self.seen[f"{name} {when}"] = moments, moments[1] + old.abs().mean() / 1000

    def first_difference(self, plain: "_Record", dtype: torch.dtype) -> str | None:
        tolerance = 1e-7 if dtype == torch.float64 else 1e-3
        for what, (ours, _) in self.seen.items():
            theirs, size = plain.seen.get(what, (ours, ours.new_zeros(())))
            if ((ours - theirs).abs() > tolerance * size).any() or (
                ours.isnan() != theirs.isnan()
            ).any():
                return what
        return None


class _Comparison:
    def __init__(self, spec: TrialSpec, dtype: torch.dtype) -> None:
        self._spec, self._dtype, self._plain = spec, dtype, _Record()
        side, self._rates = spec.settings.image_size, list[float]()
        seed_globals(0, "made-up images")
        self._images = torch.rand(2, 4 if side < 100 else 2, 3, side, side, dtype=dtype)
        self._y = torch.arange(self._images.shape[1]) % spec.num_classes
        self._preprocess = Preprocess(spec.normalization, spec.quirks.grey).to(dtype)
        self._run_plainly()

    def _module(self, state: Tensors | None = None) -> nn.Module:
        module = self._spec.module().to("cpu", self._dtype)
        module.train()
        if state:
            module.load_state_dict(state)
        return module

    def _logits(self, module: nn.Module, training: bool) -> Layer:
        def f(x: Tensor) -> Tensor:
            module.train() if training else module.eval()
            return logits_of(module(self._preprocess(x)), (len(x), self._spec.num_classes))

        return f

    def _backward(self, record: _Record, step: str, f: Layer, fixed: Callable[[], Layer]) -> None:
        """Other images stand for the attacked ones, since a sign would magnify rounding."""
        seed_globals(0, step)
        x, other = self._images.clone()
        record.add(f"the logits of {step}", clean := f(x))
        record.add(f"the attack's gradient in {step}", input_gradient(fixed(), x, self._y))
        record.add(f"the logits after the attack in {step}", attacked := f(other))
        (cross_entropy(clean, self._y) + cross_entropy(attacked, self._y)).backward()

    def _evaluate(self, record: _Record, f: Layer) -> None:
        seed_globals(0, "evaluation")
        with torch.no_grad():
            record.add("the logits in evaluation", f(self._images[0].clone()))

    def _plain_step(self, module: nn.Module, step: str) -> None:
        f, fixed = self._logits(module, True), self._logits(module, False)
        self._backward(self._plain, step, f, lambda: fixed)
        trained = [(p, p.grad) for p in module.parameters() if p.grad is not None]
        self._rates.append(_STEP / max(float(get_total_norm([g for _, g in trained])), 1))
        for weight, gradient in trained:
            weight.detach().add_(gradient, alpha=-self._rates[-1])
        module.zero_grad()

    def _run_plainly(self) -> None:
        """Every user, and the evaluation, gets a new module and a `state_dict`."""
        module = self._module()
        for weight in (p for p in module.parameters() if p.requires_grad and not p.any()):
            weight.detach().normal_(std=0.02)  # Zeros would hide all that lies behind them.
        for layer in bn_layers(module).values():
            if layer.momentum is not None and layer.num_batches_tracked is not None:
                layer.num_batches_tracked += 10**6  # We keep no count, so it must not matter.
        self._start, sent = deepcopy(_tensors(module)), deepcopy(module.state_dict())
        attributes = [_attributes(module)]
        for step in ("the first step", "the second step"):
            self._plain_step(module, step)
            attributes.append(_attributes(module))
        self._plain.add_changes("after two steps", self._start, _tensors(module))
        built, first, second = attributes
        self.hidden = [name for name in second if built.get(name) != second[name]]
        self.counters = [n for n in self.hidden if first.get(n) != second[n] and second[n][0]]
        tested = self._module(module.state_dict())
        self._evaluate(self._plain, self._logits(tested, False))
        pairs = zip(module.parameters(), tested.parameters(), strict=True)
        self._merges = not all(trained.equal(merged) for trained, merged in pairs)
        self._plain_step(module := self._module(sent), "the next user's step")
        self._plain.add_changes("after the next user's step", self._start, _tensors(module))

    def difference(self, plain: bool = False, inner_layers: Pairs = ()) -> str | None:
        """One network plays both users, and BN_a stands for the plain BN."""
        spec = self._spec
        self._quirks = spec.quirks._replace(plain=plain, inner_layers=inner_layers)
        quirks = self._quirks._replace(normalization=spec.normalization)
        self._f = f = Network(self._module(), True, quirks, spec.num_classes)
        self._sent = {name: self._start[plain_name(name)] for name in f.tensors()}
        ours, rates = _Record(), iter(self._rates)

        def train(when: str, *steps: str) -> Tensors:
            f.load(self._sent)
            for step in steps:
                self._backward(ours, step, lambda x: f(x, "adv"), lambda: f.fixed("adv"))
                f.descend(next(rates))
            state = deepcopy(f.tensors())
            adv = {plain_name(n): t for n, t in state.items() if not n.endswith(CLEAN)}
            ours.add_changes(when, self._start, adv)
            return state

        self.trained = train("after two steps", "the first step", "the second step")
        train("after the next user's step", "the next user's step")
        f.load(self._sent)
        self._evaluate(_Record(), f.fixed("adv"))  # It may leave a cache behind.
        f.load(self.trained)
        self._evaluate(ours, f.fixed("adv"))
        return ours.first_difference(self._plain, self._dtype)

    def verdict(self) -> Verdict:
        """Returns the verdict for the quirks that were tried last."""
        f, sent = self._f, self._sent
        moved = {name for name, tensor in self.trained.items() if not tensor.equal(sent[name])}
        tracking = (layer for layer in f.bn_layers if f"{layer}.adv_var" in sent)
        frozen = [layer for layer in tracking if f"{layer}.adv_var" not in moved]
        buffers = moved - f.all_parameters.keys() - f.bn_tensors()
        gradient = self._plain.seen["the attack's gradient in the second step"][0]
        moving = tuple(sorted(name for name in buffers if sent[name].is_floating_point()))
        return Verdict(
            self._quirks._replace(
                moving_buffers=moving, merges=self._merges, rebuild=bool(self.counters)
            ),
            self.counters,
            frozen,
            not has_gradient(gradient).any(),
            self._dual_bn_fault() if f.bn_layers else None,
        )

    def _dual_bn_fault(self) -> str | None:
        """Plain PyTorch has no dual BN, but BN_a must stay as it is while FedRBN calibrates."""
        f, x = self._f, self._images[0]
        f.load(self._sent)
        try:
            with user_code("a pass with frozen BN_a fails"):
                cross_entropy(f(x, "clean") + f(x, "adv", "frozen"), self._y).backward()
        except InputError as error:
            return str(error)
        now, layers = f.tensors(), (f"{layer}.adv_var" for layer in f.bn_layers)
        moved = [name for name in layers if name in now and not now[name].equal(self._sent[name])]
        return (
            f"it moves {moved[0]} while that is frozen; call no train() in forward"
            if moved
            else None
        )


def _tensors(module: nn.Module) -> Tensors:
    return {n: t.detach() for n, t in chain(module.named_parameters(), module.named_buffers())}


def _attributes(module: nn.Module) -> dict[str, tuple[bool, str]]:
    """What a `state_dict` misses: whether each is a count, and enough of it to show a change."""
    found = {}
    for prefix, layer in module.named_modules():
        values = {k: v for k, v in vars(layer).items() if k not in _OF_ANY_MODULE}
        values |= {name: layer._buffers[name] for name in layer._non_persistent_buffers_set}
        for key, value in values.items():
            name = f"{prefix}.{key}".lstrip(".")
            if isinstance(value, Tensor):
                is_count = value.numel() == 1 and key in vars(layer) and not value.requires_grad
                found[name] = is_count, repr(value.detach().sum().item())
            elif isinstance(value, int | float | list | dict):
                found[name] = True, repr(value if isinstance(value, int | float) else len(value))
    return found


def compare_with_plain_loop(spec: TrialSpec, module: nn.Module) -> Verdict:
    """`module` is only looked at."""
    model = spec.settings.model
    dtype, in_sequence = dtype_of(module), in_order(module) != [module]
    with user_code(f"the model {model} fails in a plain PyTorch loop of adversarial training"):
        native = _Comparison(spec, dtype)
    # After those real passes, or a cache that its class fills once might keep a piece of the trace.
    precise, inner = native, traced_layers(spec.module())
    # Fast paths round otherwise, and in float32 a deep network would magnify that.
    if inner or in_sequence:
        with suppress(Exception):
            precise = _Comparison(spec, torch.float64)
    fastest_first = [(precise, inner)] if inner else []
    for comparison, inner_layers in [*fastest_first, (precise if in_sequence else native, ())]:
        with suppress(Exception):  # The plain way has the last word.
            if not comparison.difference(inner_layers=inner_layers):
                return comparison.verdict()
    try:
        with user_code("it fails"):
            difference = native.difference(plain=True)
    except InputError as error:
        problem = str(error)
    else:
        if not difference:
            return native.verdict()
        problem = f"the first difference is in {difference}"
    cause = (
        "keep all of its state in parameters and persistent buffers of a fixed shape, draw from "
        "torch's global generator, and let BatchNorm alone read and update its statistics"
    )
    if native.hidden:
        cause = (
            f"it changes {listed(native.hidden, 4)}, which a state_dict lacks, and so would pass "
            "from one user to the next; keep what must last in a persistent buffer"
        )
    raise InputError(f"the model {model} would not train as in plain PyTorch ({problem}): {cause}")
