"""Shards, a long tail, the user's own partition, the whole test set, and crops."""

import json

import numpy as np
import pytest
import torch
from support import make_settings
from torch.utils.data import Subset
from torchvision.transforms.v2.functional import crop, horizontal_flip, pad

from fedrbn_ray import api
from fedrbn_ray.datasets.dataset import Domain
from fedrbn_ray.datasets.layouts.given import store_given
from fedrbn_ray.datasets.loading import list_data
from fedrbn_ray.datasets.partition import load_partition, store_partition
from fedrbn_ray.datasets.users import make_users
from fedrbn_ray.federated.augmentation import AUGMENTATIONS
from fedrbn_ray.federated.client import Client
from fedrbn_ray.utils.errors import InputError

DOMAIN, LABELS = Domain("a", range(5000), range(5000, 5100)), np.arange(5100) % 10
WHOLE = {"max_train": "all", "val_ratio": 0, "eval_every": 0}
# An image's pixels are its index.
NUMBERED = np.arange(30, dtype=np.uint8)[:, None, None].repeat(8, 1).repeat(8, 2), np.arange(30) % 3


def held(**values):
    users = make_users([DOMAIN], make_settings(**WHOLE | values), LABELS)
    assert sorted(np.concatenate([user.train for user in users])) == list(DOMAIN.pool)
    return np.array([np.bincount(LABELS[user.train], minlength=10) for user in users])


def test_a_user_holds_92_percent_of_two_classes_and_2_of_every_other():
    assert held(label_skew="shards").tolist() == (10 + 450 * np.eye(5).repeat(2, 1)).tolist()
    assert held(label_skew="shards", users_per_domain=4, shard_spill=0)[1, 1:6].tolist() == [
        0,
        250,
        500,
        500,
        0,
    ]
    with pytest.raises(InputError, match="must be below 1/50"):
        held(label_skew="shards", users_per_domain=50)


def test_a_long_tail_has_the_ratio_that_is_asked_for():
    sizes = np.sort(held(share_sizes="long-tail", size_ratio=16).sum(1))
    assert sizes == pytest.approx(5000 / 31 * 2 ** np.arange(5), abs=1)


def test_dirichlet_skew_leaves_everyone_the_least_that_is_asked_for():
    values = {"label_skew": "dirichlet", "label_concentration": 0.01, "users_per_domain": 20}
    assert (
        held(**values).sum(1).min() == 2 and held(min_user_images=10, **values).sum(1).min() == 10
    )


def test_a_crop_is_torchvisions_from_the_padded_image():
    image = torch.randint(1, 256, (3, 6, 7), dtype=torch.uint8)
    crops = [crop(pad(image, 4), top, left, 6, 7) for top in range(9) for left in range(9)]
    possible = {each.numpy().tobytes() for each in [*crops, *map(horizontal_flip, crops)]}
    draw, apply, _ = AUGMENTATIONS["crop-flip"]
    ours = apply(image.expand(3000, -1, -1, -1), draw(np.random.default_rng(0), 3000))
    assert {each.numpy().tobytes() for each in ours} == possible


@pytest.mark.parametrize(
    "given",
    [
        [[5, 1, 9], [2, 20, 3]],
        {1: np.array([2.0, 20, 3]), 0: (5, 1, 9)},
        {"a": [Subset([], [5, 1, 9]), torch.tensor([2, 20, 3])]},
    ],
)
def test_a_partition_names_images_by_their_place_as_given(given):
    listing = list_data(str(store_given({"a": {"train": NUMBERED, "test": NUMBERED}}, 8)))
    partition = load_partition(file := str(store_partition(given)), listing)
    users = make_users(listing.domains, make_settings(partition=file, **WHOLE), partition=partition)
    pixels = [[int(listing.images[row].max()) for row in user.train] for user in users]
    assert pixels == [[5, 1, 9], [2, 20, 3]] and "leaves out 24" in partition.notes[0]


def test_subsets_of_subsets_are_followed_down_to_the_set_that_was_given():
    def stored(given, data):
        return json.loads(store_partition(given, {"a": data}).read_text())

    part = Subset(whole := list(range(30)), [20, 10, 5, 7])
    users = [Subset(part, [0, 3]), Subset(part, torch.tensor([2, 1]))]
    assert stored(users, whole) == stored(users, NUMBERED) == [[20, 7], [5, 10]]
    assert stored(users, {"train": part, "test": whole}) == [[0, 3], [2, 1]]
    with pytest.raises(InputError, match="split the very set"):
        stored([Subset(whole, [0, 1])], part)


def test_a_partition_of_data_that_we_split_loses_its_test_images_and_no_others():
    listing = list_data(str(store_given({"a": NUMBERED}, 8)))
    partition = load_partition(file := str(store_partition([range(15), range(15, 30)])), listing)
    users = make_users(listing.domains, make_settings(partition=file), partition=partition)
    tested = {int(listing.images[row].max()) for row in listing.domains[0].test}
    for user, own in zip(users, (range(15), range(15, 30)), strict=True):
        pixels = sorted(int(listing.images[row].max()) for row in [*user.train, *user.val])
        assert pixels == sorted(set(own) - tested) and len(user.val) == 2
    assert partition.notes == ["6 of the partition's images are in the test split, so no user's"]


def test_a_partition_names_photos_by_their_paths(photos):
    listing, names = list_data(str(photos)), [f"red/{k}.png" for k in range(15)]
    shares = load_partition(store_partition({"art": [names], "photo": [names]}), listing).shares
    assert {listing.images[row].parent for row in shares["photo"][0]} == {photos / "photo/red"}
    elsewhere = {d: [[f"D:\\set\\{d}\\red\\{k}.png" for k in range(15)]] for d in shares}
    again = load_partition(store_partition(elsewhere), listing).shares
    assert np.array_equal(again["photo"][0], shares["photo"][0])
    for image, fits in ((3, 0), ("3.png", 3), ("photo/red/3.png", 0)):
        with pytest.raises(InputError, match=f"fits {fits} images of art"):
            load_partition(store_partition({"art": [[image]], "photo": [names]}), listing)


@pytest.mark.parametrize(
    ("content", "more", "cause"),
    [
        ("[[0, 1, 2], [2, 3, 4]]", {}, "lists 2 twice"),
        ("[[0, 1, 2], [3, 4, 30]]", {}, "lists 30, which fits 0 images"),
        ("[[0, 1, 2], [3, 4]]", {}, "gives user 1 of a 2 image"),
        ("[0, 1, 0]", {}, "a list of images for each user"),
        ("[[0, 1.5]]", {}, "1.5, which is no index"),
        ('{"b": [[0, 1, 2]]}', {}, "must name each of the domains a"),
        ('{"0": [0, 1, 2], "0": [3, 4, 5]}', {}, "named twice"),
        ("0 1 2", {}, "is not JSON"),
        ("[[0, 1, 2]]", {"users_per_domain": 2}, "leave users_per_domain out"),
        ("[[0, 1, 2]]", {"label_skew": "shards"}, "so leave label_skew none"),
    ],
)
def test_a_bad_partition_is_refused_with_the_cause(content, more, cause, tmp_path):
    (file := tmp_path / "users.json").write_text(content)
    with pytest.raises(ValueError, match=cause):
        api.train(
            {"a": {"train": NUMBERED, "test": NUMBERED}}, partition=file, image_size=8, **more
        )


def test_a_resume_needs_the_same_partition_and_evaluate_needs_none(tmp_path):
    (file := tmp_path / "users.json").write_text(json.dumps([[*range(9)], [*range(9, 30)]]))
    values = {"partition": file, "image_size": 8, "backend": "local", "out": tmp_path / "run"}
    run = api.train({"a": NUMBERED}, rounds=1, **values)
    values["partition"] = file = file.rename(tmp_path / "moved.json")
    api.train({"a": NUMBERED}, rounds=2, resume=True, **values)
    file.write_text(json.dumps([[*range(10)], [*range(10, 29)]]))
    with pytest.raises(ValueError, match=r"moved\.json has changed"):
        api.train({"a": NUMBERED}, rounds=3, resume=True, **values)
    file.unlink()
    assert api.evaluate(run, backend="local", check_samples=0)["ra"].equals(run.results["ra"])


@pytest.mark.parametrize(
    ("method", "test_set", "images", "models"),
    [("fatavg", "whole", 80, 1), ("fatavg", "domain", 40, 2), ("fatbn", "whole", 80, 4)],
)
def test_each_distinct_model_meets_all_of_its_test_set_once(
    method, test_set, images, models, digits, tmp_path, monkeypatch
):
    asked, run_tasks = [], Client.map
    monkeypatch.setattr(Client, "map", lambda *call: asked.extend(call[2]) or run_tasks(*call))
    values = {"rounds": 1, "eval_every": 0, "users_per_domain": 2, "attack_steps": 1}
    run = api.train(
        digits, method=method, test_set=test_set, backend="local", out=tmp_path / "r", **values
    )
    assert run.users["test_images"].tolist() == [images] * 4 and len(asked) == models
    again = api.evaluate(run, backend="local", check_samples=0)
    assert again[["ra", "sa"]].equals(run.results[["ra", "sa"]]) and again["images"].item() == 80
