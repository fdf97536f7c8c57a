"""Any module trains to the weights of a plain PyTorch loop, or is refused with the cause."""

from dataclasses import replace
from functools import partial

import odd_models
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import OneEach, flat, make_settings, run_rounds, same, scores_of, toy_data
from torch import nn
from torch.nn.functional import cross_entropy

from benchmarks import zoo
from benchmarks.baselines.any_model import PlainLoop, largest_difference
from fedrbn_ray.experiments.dry_step import DrySteps
from fedrbn_ray.experiments.preparing import Models, Prepared
from fedrbn_ray.federated.client import Client
from fedrbn_ray.federated.model_checks import model_facts
from fedrbn_ray.federated.spec import TrialSpec
from fedrbn_ray.federated.training import Trainer
from fedrbn_ray.models.interface import Preprocess
from fedrbn_ray.models.network import Network
from fedrbn_ray.models.quirks import NORMALIZATIONS
from fedrbn_ray.utils.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
DATA = toy_data(sizes=(8, 4, 6), held_out=1)
SETTINGS = {"image_size": 8, "batch_size": 4, "rounds": 2, "warmup_rounds": 1, "attack_steps": 2}
SETTINGS["attack_start"] = "none"


def prepared(name, method="fatavg", **values):
    settings = make_settings(model=f"odd_models:{name}", method=method, **SETTINGS | values)
    (model := Models("abc").prepare(settings)).check()
    return model


def in_float64(spec):
    build = spec.architecture
    return replace(spec, architecture=lambda: build().double(), shuffle=False)


def trained(spec, clients=Client):
    return run_rounds(Trainer(spec, DATA[1], clients(DATA[0])), 2)


def off_the_plain_loop(spec, forward=lambda module, x: module(2 * x - 1)):
    spec = in_float64(spec)
    return largest_difference(
        trained(spec), PlainLoop(spec.module, forward, spec.settings).run(*DATA)
    )


@pytest.mark.parametrize(
    ("name", "method"),
    [
        *(
            (name, method)
            for name in (
                *("lora", "Checkpointed", "HalfFrozenBN", "OwnEval", "old_weight_norm", "pruned"),
                *("masked_gradient", "hook_that_names_a_layer", "KeepsAnAverage", "frozen_body"),
                *("Squeezes", "CachesUntilLoaded"),
            )
            for method in ("fatavg", "fedrbn")
        ),
        *(
            (name, "fatavg")
            for name in (
                *("FrozenBN", "FreezesInForward", "ThawsInForward", "batch_statistics"),
                *("cumulative", "scripted", "scripted_and_frozen"),
            )
        ),
    ],
)
def test_an_odd_model_trains_to_the_weights_of_a_plain_loop(name, method):
    assert off_the_plain_loop(prepared(name, method, momentum=0.5).spec) < 1e-9


@pytest.mark.parametrize(
    ("name", "method", "cause"),
    [
        ("FrozenBN", "fedrbn", "keeps all of it frozen"),
        ("FreezesInForward", "fatavg-dbn", "keeps all of it frozen"),
        ("ThawsInForward", "fedrbn", "moves bn.adv_var while that is frozen"),
        ("scripted_and_frozen", "fedrbn", r"inside TorchScript \(bn.0\)"),
        ("scripted", "fatbn", "inside TorchScript"),
        ("NoGrad", "fatavg", "lets no gradient reach the images"),
        ("Reentrant", "fatavg", "use_reentrant=False"),
        ("Anneals", "fatavg", "it changes calls, which a state_dict lacks"),
        ("Remembers", "fatavg", "it changes mean, which a state_dict lacks"),
        ("reads_the_count", "fatavg", "let BatchNorm alone read and update its statistics"),
        ("TwoHeads", "fatavg", "dict with 2 tensors of the logits' shape"),
        ("AuxiliaryFirst", "fatavg", "the first would not train bn.bias"),
        ("with_complex", "fatavg", "mix.phase is complex"),
        ("with_sparse", "fatavg", "graph is sparse"),
        ("InBytes", "fatavg", r"for pixels in \[0, 1\]"),
        ("all_frozen", "fatavg", "no parameter that trains"),
    ],
)
def test_any_other_is_refused_with_the_cause(name, method, cause):
    with pytest.raises(InputError, match=cause):
        prepared(name, method)


def test_lazy_layers_are_refused():
    with pytest.raises(InputError, match="lazy"):
        Models("abc").prepare(make_settings(model="own_code:lazy"))


@pytest.mark.parametrize(
    ("name", "method", "note"),
    [
        ("Base", "fedrbn", ""),
        ("FrozenBN", "fatavg", ""),
        ("AsTuple", "fatavg", ""),
        ("FrozenBN", "fatbn", "2 of 2 BN layers are frozen"),
        ("HalfFrozenBN", "fedrbn", "1 of 2 BN layers are frozen or unused (bn)"),
        ("cumulative", "fedrbn", "dual BN gave bn, bn2 a moving average"),
        ("Auxiliary", "fatavg", "only [0] is trained"),
        ("Counts", "fatavg", "calls starts anew for every user"),
        ("frozen_body", "fatavg", "MACs count a whole backward pass"),
    ],
)
def test_what_a_reader_of_the_result_must_know_is_noted(name, method, note):
    notes = list(prepared(name, method).notes(DATA[1]))
    assert len(notes) == bool(note) and note in "".join(notes)


@pytest.mark.parametrize("name", ["Checkpointed", "lora", "scripted_and_frozen", "AsDict"])
def test_the_dry_step_of_a_newer_method_takes_an_odd_model(name):
    steps = DrySteps(prepared(name, "trades", attack_start="random").spec, DATA[1])
    assert steps.error is None and steps.passes[1].needed == 11


@pytest.mark.parametrize("values", [{}, {"method": "sfat", "method.rank": "current"}])
def test_a_constant_buffer_stays_exactly_as_it_is(values):
    state = trained(prepared("Masks", **values).spec)
    assert state.shared["mask"].tobytes() == odd_models.Masks(3).mask.numpy().tobytes()


def test_a_count_does_not_pass_from_user_to_user():
    spec = prepared("Counts", local_epochs=6).spec
    assert same(flat(trained(spec)), flat(trained(spec, OneEach)))


@pytest.mark.parametrize("name", ["AsDict", "AsTuple", "AsObject", "Auxiliary", "NormalizesItself"])
def test_the_same_layers_behind_another_interface_have_the_same_bits(name):
    ours, twin = (trained(prepared(each, "fedrbn").spec) for each in (name, "Base"))
    assert same(flat(ours), flat(twin))


def test_a_layer_that_merges_scores_as_its_twin_and_its_frozen_weight_stays():
    scores, states = [], []
    for name in ("lora", "lora_apart"):
        federation = Trainer(prepared(name, "fatbn", local_epochs=3).spec, DATA[1], Client(DATA[0]))
        states.append(state := run_rounds(federation, 3))
        scores.append(scores_of(federation, state, "train"))
        start = federation.initial_state().shared
        assert state.shared["mix.weight"].tobytes() == start["mix.weight"].tobytes()
    assert scores[0] == scores[1] and states[0].shared["mix.lora_B"].any()
    torch.testing.assert_close(*map(flat, states), rtol=0, atol=1e-4)


def test_frozen_parameters_are_neither_sent_nor_summed():
    calls = []

    class Watched(Client):
        def train(self, broadcast, tasks):
            calls.append((broadcast, *super().train(broadcast, tasks)))
            return [calls[-1][1]]

    trained(prepared("frozen_body").spec, Watched)
    (first, _), (second, update) = calls
    assert set(second.frozen) == {"conv.weight", "conv.bias", "mix.weight", "mix.bias"}
    assert not second.frozen.keys() & (second.shared | update.partial_sum | update.drift).keys()
    assert all(array is first.frozen[name] for name, array in second.frozen.items())


@pytest.mark.parametrize("through", ["logits", "hooked features"])
def test_a_pass_that_runs_again_finds_its_own_bn(through):
    x, y, gradients = torch.rand(4, 3, 8, 8), torch.arange(4) % 3, []
    for model in (odd_models.Base, odd_models.Checkpointed):
        torch.manual_seed(0)
        f, seen = Network(model(3), dual_bn=True), []
        if through != "logits":
            f.module.bn2.register_forward_hook(lambda *call, seen=seen: seen.append(call[2]))
        clean, frozen = f(x, "clean"), f(x, "adv", "frozen")
        (cross_entropy(seen[0] if seen else clean, y) + cross_entropy(frozen, y)).backward()
        assert not f.tensors()["bn.adv_mean"].any() and f.tensors()["bn.clean_mean"].any()
        gradients.append({name: p.grad for name, p in f.parameters.items()})
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


def test_a_model_gets_the_pixels_that_it_asks_for():
    mean = torch.tensor([0.1, 0.2, 0.3], dtype=torch.float64).view(3, 1, 1)
    spec = prepared("OwnStatistics", normalize="none").spec
    assert off_the_plain_loop(spec, lambda module, x: module((x - mean) / 0.25)) < 1e-9
    luma = torch.tensor([0.299, 0.587, 0.114], dtype=torch.float64).view(3, 1, 1)
    spec = prepared("grey").spec
    assert off_the_plain_loop(spec, lambda net, x: net(2 * (x * luma).sum(1, True) - 1)) < 1e-9
    x = torch.rand(2, 1, 8, 8)
    assert Preprocess(NORMALIZATIONS["none"], grey=True)(x.repeat(1, 3, 1, 1)).equal(x)
    with pytest.raises(InputError, match="pass --threat-model pixel"):
        prepared("OwnStatistics", threat_model="released")


def test_a_fast_path_that_would_differ_is_not_taken(monkeypatch):
    """A patched class is invisible to the choice of fast paths."""
    monkeypatch.setattr(
        nn.Conv2d, "forward", lambda m, x: m._conv_forward(x, m.weight.sin(), m.bias)
    )
    build = partial(odd_models.assemble, [("plain", "plain", "none", "plain")], 3)
    spec = TrialSpec(make_settings(model="a:b", **SETTINGS), build, 3)
    assert off_the_plain_loop(spec) > 1e-6
    assert off_the_plain_loop(replace(spec, quirks=model_facts(spec).quirks)) < 1e-9


TRAITS = odd_models.CONVOLUTIONS, odd_models.NORMS, odd_models.EXTRAS, odd_models.WRAPPERS
BLOCKS = st.lists(st.tuples(*(st.sampled_from(list(t)) for t in TRAITS)), min_size=1, max_size=3)


@settings(max_examples=20)
@given(BLOCKS, st.sampled_from(["fatavg", "fedrbn"]))
def test_a_random_module_equals_a_plain_loop_or_is_refused(blocks, method):
    values = make_settings(model="a:b", method=method, **SETTINGS)
    spec = TrialSpec(values, partial(odd_models.assemble, blocks, 3), 3)
    spec = replace(spec, quirks=(facts := model_facts(spec)).quirks)
    if method == "fedrbn" and {bn for _, bn, *_ in blocks} <= {"frozen", "group", "absent"}:
        with pytest.raises(InputError, match="works through BatchNorm"):
            Prepared(spec, facts, None).check()
    else:
        Prepared(spec, facts, None).check()
        assert off_the_plain_loop(spec) < 1e-8


@pytest.mark.slow
@pytest.mark.parametrize("model", ["shufflenet_v2_x0_5", "timm/efficientvit_b0"])
def test_a_classifier_of_the_zoo_equals_the_plain_loop(model):
    values = make_settings(**SETTINGS | {"model": model, "image_size": 32, "lr": 0.001})
    assert zoo.difference(Models("abc").prepare(values)) < zoo.TOLERANCE
