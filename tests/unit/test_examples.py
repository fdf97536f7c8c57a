"""Each example of a method equals a plain PyTorch loop, which shares no code with the product."""

import copy

import pytest
import torch
from support import ROOT, make_settings, run_rounds, toy_data, toy_net, without_start
from torch.func import functional_call
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

from fedrbn_ray import api
from fedrbn_ray.federated.client import Client
from fedrbn_ray.federated.spec import TrialSpec
from fedrbn_ray.federated.training import Trainer
from fedrbn_ray.methods.base import drawn

EXAMPLES = {"similarity": "Wasserstein", "median": "Median", "scaffold": "Scaffold"}
LR, EPSILON, STEPS, BATCH, ROUNDS = 0.1, 8 / 255, 2, 4, 3
LAYERS = ["bn1", "bn2", "bn3"]
DATASET, USERS = toy_data()


def reference(name):
    return f"{ROOT}/examples/{name}.py:{EXAMPLES[name]}"


def product(name, **values):
    """The first network, and the state after the last round."""
    values |= {"batch_size": BATCH, "attack_steps": STEPS, "warmup_rounds": 1}
    settings = make_settings(method=reference(name), **values)
    spec = TrialSpec(without_start(settings), toy_net, shuffle=False)
    federation, net = Trainer(spec, USERS, Client(DATASET)), toy_net()
    first = federation.initial_state()
    for key, parameter in net.named_parameters():
        parameter.data = torch.tensor((first.shared | first.local[0])[key])
    return net, run_rounds(federation, ROUNDS)


def batches(user):
    x, y = (torch.tensor(array[user.train]) for array in (DATASET.images, DATASET.labels))
    return list(zip(x.split(BATCH), y.split(BATCH), strict=True))


def loss(net, x, y, train, statistics):
    return cross_entropy(functional_call(net.train(train), statistics, 2 * x - 1), y)


def at_loss(net, x, y, adv):
    clean, attacked = loss(net, x, y, True, {}), x
    for _ in range(STEPS):
        attacked = attacked.clone().requires_grad_()
        (gradient,) = torch.autograd.grad(loss(net, attacked, y, False, adv), attacked)
        attacked = attacked.detach() + 1.25 * EPSILON / STEPS * gradient.sign()
        attacked = attacked.clamp(x - EPSILON, x + EPSILON).clamp(0, 1)
    return (clean + loss(net, attacked, y, True, adv)) / 2


def fat(start, user, correction=None):
    net = copy.deepcopy(start)
    sgd = torch.optim.SGD(net.parameters(), LR)
    for x, y in batches(user):
        sgd.zero_grad()
        (at_loss(net, x, y, {}) if user.at else loss(net, x, y, True, {})).backward()
        for name, parameter in net.named_parameters() if correction else ():
            parameter.grad += correction[name]
        sgd.step()
    return floats(net)


def floats(net):
    return {name: t for name, t in net.state_dict().items() if t.is_floating_point()}


def mean(models, users):
    total = sum(len(user.train) for user in users)
    pairs = list(zip(models, users, strict=True))
    return {name: sum(m[name] * len(u.train) for m, u in pairs) / total for name in models[0]}


def assert_equal(arrays, tensors, statistics="clean"):
    for name, tensor in tensors.items():
        ours = torch.tensor(arrays[name.replace("running", statistics)])
        assert_close(ours, tensor, rtol=0, atol=1e-9)


def test_the_median():
    net, state = product("median")
    for _ in range(ROUNDS):
        models = [fat(net, user) for user in USERS]
        median = {n: torch.stack([m[n] for m in models]).quantile(0.5, dim=0) for n in models[0]}
        net.load_state_dict(median, strict=False)
    assert_equal(state.shared, floats(net))


@pytest.mark.parametrize(("server_lr", "per_round"), [(1, 4), (0.7, 3)])
def test_scaffold(server_lr, per_round):
    net, state = product("scaffold", users_per_round=per_round, **{"method.server_lr": server_lr})
    c = {name: torch.zeros_like(parameter) for name, parameter in net.named_parameters()}
    own = [dict(c) for _ in USERS]
    for round_ in range(1, ROUNDS + 1):
        users = [USERS[k] for k in drawn(make_settings(users_per_round=per_round), 4, round_)]
        x, models = copy.deepcopy(floats(net)), []
        for user in users:
            c_i, steps = own[user.id], len(batches(user))
            models.append(y := fat(net, user, {n: c[n] - c_i[n] for n in c}))
            own[user.id] = {n: c_i[n] - c[n] + (x[n] - y[n]) / (steps * LR) for n in c}
        c = {n: sum(c_i[n] for c_i in own) / len(USERS) for n in c}
        y = mean(models, users)
        net.load_state_dict(y | {n: x[n] + server_lr * (y[n] - x[n]) for n in c}, strict=False)
    assert_equal(state.shared, floats(net))
    assert_equal(state.server_kept, c)


def test_the_other_similarity():
    first, state = product("similarity", temperature=0.5)
    nets = [copy.deepcopy(first) for _ in USERS]
    advs = [{n: t.clone() for n, t in floats(first).items() if "running" in n} for _ in USERS]
    for round_ in range(1, ROUNDS + 1):
        for user, net, adv in zip(USERS, nets, advs, strict=True):
            sgd = torch.optim.SGD(net.parameters(), LR)
            for x, y in batches(user):
                sgd.zero_grad()
                if user.at:
                    at_loss(net, x, y, adv).backward()
                elif round_ == 1:
                    loss(net, x, y, True, {}).backward()
                else:
                    (loss(net, x, y, False, adv) / 2).backward()
                    torch.nn.utils.clip_grad_norm_(net.parameters(), 10)
                    (loss(net, x, y, True, {}) / 2).backward()
                sgd.step()
        shared = {n: t for n, t in mean([*map(floats, nets)], USERS).items() if "bn" not in n}
        for net in nets:
            net.load_state_dict(shared, strict=False)
        for target in (1, 3):
            near = torch.stack([-wasserstein(nets[target], nets[source]) for source in (0, 2)])
            a, b = (near / 0.5).softmax(0)
            advs[target] = {name: a * advs[0][name] + b * advs[2][name] for name in advs[0]}
    assert 0.05 < a < 0.95 and state.alpha[-1].tolist() == pytest.approx([float(a), float(b)])
    for user, net, adv in zip(USERS, nets, advs, strict=True):
        assert_equal(state.shared | state.local[user.id], floats(net))
        assert_equal(state.local[user.id], adv, "adv")


def wasserstein(first, second):
    distances = []
    for a, b in ((getattr(first, layer), getattr(second, layer)) for layer in LAYERS):
        means, stds = a.running_mean - b.running_mean, a.running_var.sqrt() - b.running_var.sqrt()
        distances.append((means.square().sum() + stds.square().sum()).sqrt())
    return sum(distances) / len(LAYERS)


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_resumes_bit_for_bit(name, digits, tmp_path):
    values = {"method": reference(name), "backend": "local", "users_per_round": 5, "at_ratio": 0.5}
    values |= {"users_per_domain": 4, "image_size": 8, "attack_steps": 1, "eval_every": 1}
    whole = api.train(digits, out=tmp_path / "whole", rounds=4, warmup_rounds=1, **values)
    for rounds in (1, 3, 4):
        out = tmp_path / "broken"
        broken = api.train(digits, out=out, resume=True, rounds=rounds, warmup_rounds=1, **values)
    assert "continued from round 3" in (out / "manifest.json").read_text()
    for file in ("last.safetensors", "model.safetensors", "results.csv"):
        assert (out / file).read_bytes() == (tmp_path / "whole" / file).read_bytes()
    numbers = [run.rounds.filter(regex="loss|val|server") for run in (whole, broken)]
    assert numbers[0].equals(numbers[1])
