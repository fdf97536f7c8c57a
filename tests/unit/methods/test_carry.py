"""Kept perturbations against a plain loop, and the ablation's control."""

import numpy as np
import pytest
import torch
from support import flat, run_rounds, same, toy_data, toy_federation
from torch.nn.functional import cross_entropy

from fedrbn_ray import api
from fedrbn_ray.methods.fatbn_carry import FATBNCarry, _pack, _unpack

EPSILON = 8 / 255


def spied(monkeypatch):
    """Each ST step, with the images that the network was shown and the gradient at them."""
    seen, loss = [], FATBNCarry._loss

    def spy(self, step, shown, half):
        value = loss(self, step, shown, half)
        (gradient,) = torch.autograd.grad(value, shown, retain_graph=True)
        seen.append((step, shown.detach().clone(), gradient))
        return value

    monkeypatch.setattr(FATBNCarry, "_loss", spy)
    return seen


@pytest.mark.parametrize("augment", ["none", "crop-flip", "flip-rotate"])
def test_a_perturbation_follows_its_image_and_the_gradient(monkeypatch, augment):
    seen, (dataset, users) = spied(monkeypatch), toy_data(sizes=(8, 11), at=(0,))
    run_rounds(
        toy_federation(
            (dataset, users), method="fatbn-carry", augment=augment, local_epochs=2, fast=False
        ),
        3,
    )
    images = torch.tensor(dataset.images[users[1].train])
    kept, perturbed = torch.zeros_like(images), 0
    for step, shown, gradient in seen:
        half, own = (len(step.y) + 1) // 2, step.indices
        assert step.augment(images[own]).equal(step.x)
        kept[own[half:]] = 0
        assert torch.allclose(shown, (step.x + step.augment(kept[own])).clamp(0, 1))
        perturbed += int((shown != step.x).any())
        # Where each shown pixel came from, counted from 1. The padding has 0.
        places = step.augment(torch.arange(1.0, 1 + shown.numel()).double().view_as(shown)).long()
        pulled = (
            torch.zeros(1 + shown.numel()).double().index_add(0, places.ravel(), gradient.ravel())
        )
        kept[own] = (kept[own] + EPSILON * pulled[1:].view_as(shown).sign()).clamp(
            -EPSILON, EPSILON
        )
    assert (len(seen), perturbed) == (18, 15)  # All but the first epoch.


@pytest.mark.usefixtures("every_fast_path")
def test_the_fast_paths_give_the_same_perturbations():
    fast, plain = (
        run_rounds(toy_federation(method="fatbn-carry", fast=f), 3) for f in (True, False)
    )
    assert [*fast.kept[1]] == ["signs"] and same(fast.kept[1], plain.kept[1]) and not fast.kept[0]


def test_it_costs_an_st_user_three_passes_and_a_fifth_of_their_images(digits, tmp_path):
    flags = {"rounds": 3, "attack_steps": 1, "image_size": 10, "backend": "local", "data": digits}
    ours, fatbn = (api.train(method=m, out=tmp_path / m, **flags) for m in ("fatbn-carry", "fatbn"))
    assert ours.results["macs"].equals(fatbn.results["macs"])
    expected = ours.users["train_images"] * 3 * 10 * 10 / 5 * (ours.users["role"] == "ST")
    assert ours.users["kept_bytes"].tolist() == expected.tolist()
    api.train(method="fatbn-carry", out=tmp_path / "parts", **flags | {"rounds": 2})
    api.train(method="fatbn-carry", out=tmp_path / "parts", resume=True, **flags)
    whole, parts = (tmp_path / name / "last.safetensors" for name in ("fatbn-carry", "parts"))
    assert whole.read_bytes() == parts.read_bytes()


def test_a_stored_byte_holds_five_signs_in_base_3_lowest_first():
    stored = torch.arange(243, dtype=torch.uint8)[None]
    signs = torch.tensor([[byte // 3**k % 3 - 1.0 for k in range(5) for byte in range(243)]])
    assert _unpack(stored).equal(signs) and _pack(signs).equal(stored)
    assert _unpack(stored).equal(signs)  # Packing left them as they were.


def test_with_a_radius_of_0_it_is_fatbn():
    servers = (toy_federation(method=m, epsilon=0, fast=False) for m in ("fatbn", "fatbn-carry"))
    fatbn, ours = (flat(run_rounds(server, 2)) for server in servers)
    assert all(np.allclose(fatbn[name], ours[name]) for name in fatbn)


def test_the_control_calibrates_on_the_users_own_statistics():
    state = run_rounds(server := toy_federation(method="fedrbn-own", batch_size=12), 2)
    own, at = state.local[1], state.local[0]
    assert (own["bn2.adv_var"] == own["bn2.clean_var"]).all()
    assert (at["bn2.adv_var"] != at["bn2.clean_var"]).any()
    f, dataset = server.spec.network(), server._clients._dataset
    losses = []
    for user in (server.users[1], server.users[3]):
        f.load(f.place(state.shared | state.local[user.id]))
        x, y = (torch.tensor(each[user.train]) for each in (dataset.images, dataset.labels))
        losses.append(cross_entropy(f(x, "clean", "frozen"), y).item())
    assert server.run_round(state)[1].losses["calibration"] == pytest.approx(np.mean(losses))
