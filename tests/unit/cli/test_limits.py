"""Past a limit the refusal is quick, and within the limits no input ends in a traceback."""

import json
import math
import resource
import struct
import subprocess
import zlib
from contextlib import suppress
from zipfile import ZipFile

import numpy as np
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from processes import command, environment
from support import make_settings

from fedrbn_ray.config.request import Request, resolve
from fedrbn_ray.config.schema import Searching, Settings
from fedrbn_ray.config.spaces import load_space
from fedrbn_ray.datasets.dataset import Domain
from fedrbn_ray.datasets.loading import list_data, load_images
from fedrbn_ray.datasets.users import make_users
from fedrbn_ray.experiments.search import Search, check_search
from fedrbn_ray.utils.errors import InputError

ALIASES = "method.a0: &a0 [1, 1, 1, 1, 1, 1, 1, 1, 1]\n" + "".join(
    f"method.a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(12)
)
TEN = list(range(1, 11))


def capped(*arguments, cwd):
    """With 1 GB of data and 20 s of processor time, however busy the machine is."""

    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))

    env = environment(OPENBLAS_NUM_THREADS="1")
    done = subprocess.run(
        command(*arguments), cwd=cwd, env=env, preexec_fn=cap, capture_output=True
    )
    (line,) = done.stderr.decode().splitlines()
    assert done.returncode == 2
    return line


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("# a comment\n" * 30_000, "may have 250,000 bytes"),
        ("lr: " + "[" * 200_000, "nested 16 deep"),
        ("- " * 100_000 + "1", "nested 16 deep"),
        ("lr: &a [*a]", "recursive"),
        (ALIASES + "method: *a12", "aliases make more than"),
        (json.dumps(dict.fromkeys(Settings.names()[:30], TEN)), "a sweep may have 10,000"),
        ("lr: [" + "[], " * 9000 + "1" * 200_000 + "]", "must be"),
    ],
    ids=["size", "brackets", "dashes", "cycle", "aliases", "trials", "one long line"],
)
def test_a_space_past_a_limit(tmp_path, content, message):
    (tmp_path / "space.yaml").write_text(content)
    assert message in capped("tune", "--space", "space.yaml", cwd=tmp_path)


def test_a_file_without_end_and_too_many_seeds(tmp_path):
    assert "250,000 bytes" in capped("train", "--config", "/dev/zero", cwd=tmp_path)
    assert "may have 10,000" in capped("tune", "--space", "lambda", "--seeds", 10**12, cwd=tmp_path)
    assert "1024" in capped("train", "--image-size", 10**6, cwd=tmp_path)


def test_a_photo_of_ten_billion_pixels(photos):
    file = photos / "art/red/0.png"
    png = file.read_bytes()
    header = b"IHDR" + struct.pack(">II", 10**5, 10**5) + png[24:29]
    for each in file.parent.iterdir():
        each.write_bytes(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])
    line = capped("data", "show", photos, cwd=photos.parent)
    assert "art/red/" in line and "exceeds limit" in line


def test_arrays_that_the_memory_cannot_hold(digits, tmp_path, monkeypatch):
    listing = list_data(str(digits))
    with pytest.raises(InputError, match=r"240 images at image_size 100000 would take 7,200\.0 GB"):
        load_images(listing, 100_000)
    (folder := tmp_path / "arrays").mkdir()
    with ZipFile(folder / "a.npz", "w") as archive:
        archive.writestr("images.npy", b"")
        archive.infolist()[0].file_size = 10**13
    assert "would take 10,000.0 GB" in capped("data", "show", folder, cwd=tmp_path)


WORDS = ["all", "each", "up-to-2", "8/255", "20%", "1/0", "1e-320", "1e999", "nan", "", "a,b", "~"]
WORDS += ["optuna", "asha", "dirichlet", "classes", "FedRBN", "a:b", "9" * 400, "²", "\0"]
SCALARS = st.sampled_from(WORDS) | st.integers(-1, 12) | st.floats() | st.floats(0, 1) | st.none()
KINDS = st.sampled_from(["uniform", "log_uniform", "integer", "choice", "x"])
VALUES = st.recursive(
    SCALARS | st.booleans(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KINDS, inner, max_size=1),
    max_leaves=4,
) | st.dictionaries(KINDS, st.lists(SCALARS, min_size=2, max_size=2), min_size=1, max_size=1)
KEYS = st.sampled_from([*Settings.names(), *Searching.names(), "grids", "method.x", "actors"])


@settings(max_examples=400)
@given(st.dictionaries(KEYS, VALUES, max_size=2), st.sampled_from([json.dumps, yaml.safe_dump]))
def test_any_file_gives_settings_that_read_back_the_same_or_a_message(
    tmp_path_factory, content, dump
):
    (file := tmp_path_factory.getbasetemp() / "any.yaml").write_text(dump(content))
    points = []
    with suppress(InputError):
        points += resolve({}, file)[1]
    with suppress(InputError):
        check_search(request := Request({}, None, load_space(str(file))))
        request.refuse_unread()
        points += Search(request).points
    for point in (point for point in points if not point.own):
        assert make_settings(**json.loads(point.model_dump_json())) == point


@given(
    st.lists(
        st.lists(st.integers(1, 99), min_size=1, max_size=4, unique=True), min_size=3, max_size=3
    )
)
def test_a_space_is_the_product_of_its_axes(tmp_path_factory, axes):
    names = ["rounds", "seed", "attack_steps"]
    (file := tmp_path_factory.getbasetemp() / "grid.yaml").write_text(
        yaml.safe_dump(dict(zip(names, axes, strict=True)))
    )
    points = [
        (s.rounds, s.seed, s.attack_steps) for s in resolve({}, space=load_space(str(file)))[1]
    ]
    assert len(set(points)) == len(points) == math.prod(map(len, axes))
    assert [set(values) for values in zip(*points, strict=True)] == [*map(set, axes)]


@settings(max_examples=300)
@given(
    st.integers(1, 80),
    st.fixed_dictionaries(
        {
            "users_per_domain": st.integers(1, 9) | st.just(10**20),
            "val_ratio": st.floats(0, 1),
            "at_ratio": st.floats(0, 1),
            "classes_per_user": st.integers(1, 4),
            "size_concentration": st.floats(0, allow_infinity=False),
            "label_concentration": st.floats(0, allow_infinity=False),
        }
    ),
    st.sampled_from(
        [{}, {"share_sizes": "dirichlet"}, *({"label_skew": s} for s in ("dirichlet", "classes"))]
    ),
)
def test_any_partition_is_whole_or_refused(pool, values, rule):
    domain = Domain("a", range(pool), range(pool, pool + 9))
    with suppress(InputError):
        users = make_users([domain], make_settings(**values, **rule), np.arange(pool + 9) % 3)
        rows = np.concatenate([rows for u in users for rows in (u.train, u.val, u.test)])
        assert sorted(rows) == list(range(pool + 9))
        assert all(len(u.train) >= 2 and len(u.val) and len(u.test) for u in users)
