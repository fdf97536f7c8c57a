"""Kept perturbations against a plain loop, and the ablation's control."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support import flat, run_rounds, same, toy_data, toy_federation
from torch.nn.functional import cross_entropy

from fedrbn_ray import api
from fedrbn_ray.methods.fatbn_carry import FATBNCarry, _pack, _unpack
from fedrbn_ray.utils.errors import InputError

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


@pytest.mark.parametrize("augment", ["crop-flip", "flip-rotate"])
def test_a_perturbed_image_comes_in_the_view_that_its_gradient_was_taken_in(monkeypatch, augment):
    seen, (dataset, users) = spied(monkeypatch), toy_data(sizes=(8, 11), at=(0,))
    flags = {"method": "fatbn-carry-view", "augment": augment, "local_epochs": 2, "fast": False}
    run_rounds(toy_federation((dataset, users), **flags), 3)
    images, last, repeated, renewed = torch.tensor(dataset.images[users[1].train]), {}, 0, []
    for step, shown, gradient in seen:
        assert step.augment(images[step.indices]).equal(step.x)
        for place, index in enumerate(step.indices.tolist()):
            x, delta = step.x[place], 0
            if index in last and 2 * place < len(shown):
                before, delta = last[index]
                assert x.equal(before)
                repeated += 1
            elif index in last:
                renewed.append(not x.equal(last[index][0]))
            assert torch.allclose(shown[place], (x + delta).clamp(0, 1))
            last[index] = x, (delta + EPSILON * gradient[place].sign()).clamp(-EPSILON, EPSILON)
    assert (repeated, len(renewed)) == (30, 25) and np.mean(renewed) > 0.7


def test_until_an_image_has_a_view_it_takes_the_usual_one():
    servers = (
        toy_federation(method=method, augment="crop-flip", fast=False)
        for method in ("fatbn", "fatbn-carry-view")
    )
    fatbn, ours = (run_rounds(server, 1).shared for server in servers)
    assert all(np.allclose(fatbn[name], ours[name]) for name in fatbn)


def test_without_augmentation_there_is_no_view_to_keep():
    plain, ours = (
        run_rounds(toy_federation(method=m), 3) for m in ("fatbn-carry", "fatbn-carry-view")
    )
    assert same(flat(plain), flat(ours)) and [*ours.kept[1]] == ["signs"]


@pytest.mark.parametrize("augment", ["none", "crop-flip", "flip-rotate"])
def test_a_step_can_be_shown_in_other_views(monkeypatch, augment):
    steps, (dataset, users) = [], toy_data(sizes=(8, 9), at=(0,))  # A lone image joins a batch.

    def spy(self, step):
        other = step.with_views(step.views.roll(1, 0))
        other.log(other=cross_entropy(step.f(other.x), other.y))
        steps.append((step, other))
        return cross_entropy(step.f(step.x), step.y)

    monkeypatch.setattr(FATBNCarry, "st_loss", spy)
    server = toy_federation((dataset, users), method="fatbn-carry", augment=augment)
    assert "other" in server.run_round(server.initial_state())[1].losses
    assert [len(step.y) for step, _ in steps] == [4, 5]
    for step, other in steps:
        images = torch.tensor(dataset.images[users[1].train])[step.indices]
        assert other.x.equal(step.augment(images.roll(-1, 0)).roll(1, 0))
        assert other.x.equal(other.augment(images)) and other.x.equal(step.x) == (augment == "none")
        assert other.y.equal(step.y) and other.indices.equal(step.indices)
        assert other.with_views(step.views).x.equal(step.x)
        assert other.with_views(step.views * torch.nan).x.equal(other.x)
        assert step.with_views(step.views).views.equal(step.views)


def darkened(step):
    step.x.mul_(0.5)
    return step


@pytest.mark.parametrize("augment", ["crop-flip", "flip-rotate"])
@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (
            lambda s: s.with_views(s.views[1:]),
            r"float64 tensor of shape \(4, \d\), like step.views$",
        ),
        (lambda s: s.with_views(s.views.long()), "needs a float64 tensor"),
        (lambda s: s.with_views(None), "needs a float64 tensor"),
        (lambda s: s.with_views(s.views + 9), "a row that is no view under"),
        (lambda s: s.with_views(s.views - 1.5), "a row that is no view under"),
        (lambda s: next(s.batches()).with_views(s.views), "This step is not augmented"),
        (lambda s: darkened(s).with_views(s.views), "would undo your change to step.x"),
        (lambda s: replace(s, x=s.x / 2).with_views(s.views), "would undo your change to step.x"),
    ],
)
def test_views_that_would_give_other_images_than_meant_are_refused(
    monkeypatch, augment, mistake, message
):
    monkeypatch.setattr(FATBNCarry, "st_loss", staticmethod(mistake))
    with pytest.raises(InputError, match=message):
        run_rounds(toy_federation(method="fatbn-carry", augment=augment), 1)


@pytest.mark.usefixtures("every_fast_path")
def test_the_fast_paths_give_the_same_perturbations():
    fast, plain = (
        run_rounds(toy_federation(method="fatbn-carry", fast=f), 3) for f in (True, False)
    )
    assert [*fast.kept[1]] == ["signs"] and same(fast.kept[1], plain.kept[1]) and not fast.kept[0]


@pytest.mark.parametrize(("method", "view"), [("fatbn-carry", 0), ("fatbn-carry-view", 24)])
def test_an_st_user_pays_three_passes_and_a_fifth_of_their_images(digits, tmp_path, method, view):
    flags = {"rounds": 3, "attack_steps": 1, "image_size": 10, "backend": "local", "data": digits}
    flags |= {"augment": "crop-flip"}
    ours, fatbn = (api.train(method=m, out=tmp_path / m, **flags) for m in (method, "fatbn"))
    assert ours.results["macs"].equals(fatbn.results["macs"])
    assert ("fatbn-carry-view is made for it" in str(ours.results["notes"][0])) == (not view)
    expected = ours.users["train_images"] * (3 * 10 * 10 / 5 + view) * (ours.users["role"] == "ST")
    assert ours.users["kept_bytes"].tolist() == expected.tolist()
    api.train(method=method, out=tmp_path / "parts", **flags | {"rounds": 2})
    api.train(method=method, out=tmp_path / "parts", resume=True, **flags)
    whole, parts = (tmp_path / name / "last.safetensors" for name in (method, "parts"))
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
    f, dataset = server.spec.network(), server._clients.batches.dataset
    losses = []
    for user in (server.users[1], server.users[3]):
        f.load(f.place(state.shared | state.local[user.id]))
        x, y = (torch.tensor(each[user.train]) for each in (dataset.images, dataset.labels))
        losses.append(cross_entropy(f(x, "clean", "frozen"), y).item())
    assert server.run_round(state)[1].losses["calibration"] == pytest.approx(np.mean(losses))
