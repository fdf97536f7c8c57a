"""`fedrbn_ray.api`."""

import sys
import typing

import numpy as np
import own_code
import pytest
import torch
from processes import succeed
from support import load_dataset
from torch.utils.data import TensorDataset
from torchvision.datasets import ImageFolder

from fedrbn_ray import api
from fedrbn_ray._api import options
from fedrbn_ray._data.given import store_given
from fedrbn_ray._settings.attacks import Choice, Evaluation
from fedrbn_ray._settings.schema import Launch, Settings

IMAGES = np.random.default_rng(0).integers(256, size=(20, 8, 8, 3), dtype=np.uint8)
LABELS = np.arange(20) % 2


def test_every_setting_has_a_typed_keyword():
    def keywords(kind):
        return {name.removesuffix("_") for name in typing.get_type_hints(kind)}

    named = {*Settings.names(), *Launch.names(), "method_settings"}
    assert keywords(options.Options) == named - {"data", "out"}
    named = {*Evaluation.names(), *Launch.names("resources")}
    assert keywords(options.EvaluateOptions) == named - {"data", "attack"}
    assert keywords(options.ExportOptions) == set(Choice.names())


def test_arrays_and_datasets_are_the_same_data_in_the_order_given():
    floats = torch.tensor(IMAGES).permute(0, 3, 1, 2) / 255
    forms = [
        (IMAGES, LABELS),
        (floats, torch.tensor(LABELS)[:, None]),
        TensorDataset(floats, torch.tensor(LABELS)),
        (list(IMAGES), LABELS.tolist()),
    ]
    parts = {"train": (IMAGES[:15], LABELS[:15]), "test": (IMAGES[15:], LABELS[15:])}
    (file,) = {store_given({"z": form, "a": parts}, 8) for form in forms}
    dataset = load_dataset(file, 8)
    assert [(d.name, len(d.pool), len(d.test)) for d in dataset.domains] == [
        ("z", 16, 4),
        ("a", 15, 5),
    ]
    assert np.array_equal(dataset.images[20:], IMAGES.transpose(0, 3, 1, 2))


def test_image_folders_that_number_their_classes_differently_are_refused(photos):
    sets = {name: ImageFolder(photos / name) for name in ("art", "photo")}
    assert load_dataset(store_given(sets, 8), 8).num_classes == 3
    (photos / "art/blue").rename(photos / "blue")
    with pytest.raises(ValueError, match="gives the class 'green' the label 1, and an earlier"):
        api.train(sets | {"art": ImageFolder(photos / "art")})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"lamda": 1}, "did you mean 'lambda'"),
        ({"lambda_": 2}, "^lambda is 2, but must be less"),
        ({"model": lambda num_classes: None}, "under a name of its own"),
        ({"model": own_code.no_bn(3)}, "this Sequential is not"),
        ({"data": (IMAGES, LABELS)}, "a dict from each domain's name"),
        ({"data": {"a": IMAGES}}, r"must be \(images, labels\) or a Dataset"),
        ({"data": {"a": (IMAGES / 127.5 - 1, LABELS)}}, "leave any normalisation out"),
        ({"data": {"a": (IMAGES, LABELS[1:])}}, "20 images, but labels of shape"),
        ({"data": dict.fromkeys(["train", "test"], (IMAGES, LABELS))}, "looks like a test split"),
        ({"data": "nowhere"}, "does not exist"),
    ],
)
def test_a_mistake_is_a_value_error(arguments, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        api.train(out=tmp_path / "out", **arguments)
    assert not (tmp_path / "out").exists()


NOTEBOOK = """
import signal, numpy as np, torch
from torch import nn
from fedrbn_ray import api

class Mine(api.FedRBN):
    scale: float = 1
    def at_loss(self, step):
        return self.scale * super().at_loss(step)

def net(num_classes):
    return nn.Sequential(nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(192, num_classes))

images = np.random.default_rng(0).random((60, 8, 8))
before = torch.get_rng_state(), signal.getsignal(signal.SIGTERM)
space = {"method": Mine, "method.scale": np.array([1, 1e30])}
try:
    data = {"a": (images, np.arange(60) % 2)}
    api.sweep(space, data, model=net, image_size=8, rounds=2, out="out")
except RuntimeError as error:
    print("RAISED", error)
assert before[0].equal(torch.get_rng_state()) and before[1] == signal.getsignal(signal.SIGTERM)
print("EXPORTED", api.export("out", 1).name)
"""


def test_a_method_and_a_model_that_are_in_no_file(tmp_path):
    output = succeed([sys.executable, "-c", NOTEBOOK], tmp_path).stdout
    assert (
        "RAISED not every trial of out finished; Mine_scale=1e+30_seed=0: training diverged"
        in output
    )
    assert "EXPORTED user1.pt" in output and "RA, SA and MACs" in output
    assert api.load_results(tmp_path / "out")["method.scale"].tolist() == [1]
    with pytest.raises(ValueError, match="say where the run's model is now"):
        api.export(tmp_path / "out", 1)
