import os
import pickle
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import settings
from PIL import Image

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)  # As in a client actor, so that results can be compared bit for bit.


@pytest.fixture(scope="session", autouse=True)
def private_home():
    """No test reads or writes the user's cache, Ray token or Ray settings."""
    home = tempfile.mkdtemp(prefix="rbn")  # Short, since Ray's socket paths have a limit.
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("RAY_")]:
            patch.delenv(name)
        for name in ("FORCE_COLOR", "TTY_COMPATIBLE"):
            patch.delenv(name, raising=False)
        for name in ("HOME", "RAY_TMPDIR", "XDG_CACHE_HOME"):
            patch.setenv(name, home)
        yield Path(home)
    shutil.rmtree(home, ignore_errors=True)


@pytest.fixture(scope="session")
def digits_template(tmp_path_factory):
    """Two small domains in FedBN's layout, in which a bright bar's position gives the label."""
    root = tmp_path_factory.mktemp("digits")
    rng = np.random.default_rng(0)
    for domain, shape in {"USPS": (16, 16), "SVHN": (32, 32, 3)}.items():
        (root / domain / "partitions").mkdir(parents=True)
        for name in ("partitions/train_part0", "partitions/train_part1", "test"):
            labels = rng.integers(10, size=40)
            images = rng.integers(100, size=(40, *shape), dtype=np.uint8)
            for image, label in zip(images, labels, strict=True):
                image[label * shape[0] // 10] = 255
            (root / domain / f"{name}.pkl").write_bytes(pickle.dumps((images, labels)))
    return root


@pytest.fixture
def every_fast_path(monkeypatch):
    """Toy layers take the paths that only large ones would."""
    monkeypatch.setattr("fedrbn_ray.models.kernels.layers._dft_pays", lambda *_: True)
    for module in ("layers", "gradient"):
        monkeypatch.setattr(f"fedrbn_ray.models.kernels.{module}.is_wide", lambda *_: True)
    # With so few channels, dead ReLUs leave some pixels a gradient of exactly 0. Through a DFT
    # it is about 1e-18, and the attack would step along that.
    monkeypatch.setattr(torch.Tensor, "sign", lambda t: torch.sign(t * (t.abs() > 1e-15)))


@pytest.fixture
def digits(digits_template, tmp_path):
    return shutil.copytree(digits_template, tmp_path / "digits")


@pytest.fixture
def photos(tmp_path):
    """Two domains of image folders, in which the strongest colour gives the class."""
    rng = np.random.default_rng(0)
    for domain in ("art", "photo"):
        for channel, name in enumerate(("red", "green", "blue")):
            folder = tmp_path / "photos" / domain / name
            folder.mkdir(parents=True)
            for number in range(15):
                pixels = rng.integers(100, size=(20 + number, 24, 3), dtype=np.uint8)
                pixels[..., channel] += 150
                Image.fromarray(pixels).save(folder / f"{number}.png")
    return tmp_path / "photos"
