"""A user's own images are used whole and read right, and every caption names what was not."""

import shutil
import struct
import zlib

import numpy as np
import pytest
from folders import printed
from PIL import Image
from support import make_settings

from fedrbn_ray import api
from fedrbn_ray.datasets.layouts.given import store_given
from fedrbn_ray.datasets.loading import list_data, load_images
from fedrbn_ray.datasets.users import make_users
from fedrbn_ray.reporting.report import pictures_of
from fedrbn_ray.reporting.results import gather
from fedrbn_ray.reporting.samples import samples
from fedrbn_ray.reporting.tables.kinds import TABLES, table_text
from fedrbn_ray.runs.reader import StoredRun
from fedrbn_ray.utils.errors import InputError

BRIEF = {"backend": "local", "method": "fatavg", "at_ratio": 0, "rounds": 1, "attack_steps": 1}
BRIEF |= {"users_per_domain": 2, "batch_size": 256}


def noise(*shape, below=256):
    return np.random.default_rng(0).integers(below, size=shape, dtype=np.uint8)


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    if pixels.dtype == np.uint8 or pixels.ndim == 2:
        return Image.fromarray(pixels).save(path)
    kind = {2: 4, 3: 2, 4: 6}[pixels.shape[2]]  # Pillow writes no 16-bit colour.
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)
    header = b"IHDR" + struct.pack(">IIBBBBB", *pixels.shape[1::-1], 16, kind, 0, 0, 0)
    chunks = (header, b"IDAT" + zlib.compress(rows), b"IEND")
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    return path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


def folder(root, images, suffix="png"):
    for k, image in enumerate(images):
        save(root / f"scan/{k % 2}/{k}.{suffix}", image)
    return str(root)


def pixels(data, **how):
    return load_images(list_data(str(data), **how), 8).images


@pytest.mark.parametrize("given", [False, True])
def test_all_images_are_used_at_their_size_unless_a_cut_is_asked_for(given, tmp_path, capsys):
    arrays = {"images": noise(2500, 12, 12), "labels": np.arange(2500) % 2}
    np.savez(tmp_path / "own.npz", **arrays)
    data = {"own": tuple(arrays.values())} if given else tmp_path
    run = api.train(data, out=tmp_path / "whole", **BRIEF)
    assert run.users[["train_images", "test_images"]].sum().tolist() == [1700, 500]
    assert run.results["image_size"].item() == 12 and "cut to" not in capsys.readouterr().out
    assert api.evaluate(run, data=data, backend="local", check_samples=0)["images"].item() == 500

    run = api.train(data, out=tmp_path / "cut", preset="quick", **BRIEF)
    said = "cut to 1,115 training, 200 validation and 480 test images a domain, resized to 28"
    assert capsys.readouterr().out.count(said) == 2  # In the plan, and under the table.
    results = gather([run.folder])
    texts = [table_text(results, t, "md") for make in TABLES.values() for t in make(results)]
    texts += [picture.caption for picture in pictures_of(results, "learning")]
    assert len(texts) > 3 and all(said in text for text in texts)
    assert api.train(data, out=run, resume=True, **BRIEF).results["max_train"].item() == 1115


@pytest.mark.parametrize(("sides", "size"), [([40], 40), ([16, 32], 32), ([30, 100], 64), ([4], 8)])
def test_no_image_is_shrunk_up_to_64_pixels(sides, size, tmp_path):
    images = [noise(10, side, side)[k] for k in range(10) for side in sides]
    given = store_given({"scan": (images, np.arange(len(images)) % 2)}, None)
    for listing in map(list_data, (folder(tmp_path, images), str(given))):
        assert (listing.image_size, listing.sides) == (size, (sides[0], sides[-1]))


@pytest.mark.parametrize("bits", [8, 10, 12, 14])
@pytest.mark.parametrize("kind", ["png", "tif", "colour", "alpha", "npz", "arrays", "PIL"])
def test_a_16_bit_file_is_scaled_by_the_data_sets_depth(kind, bits, tmp_path):
    plain = noise(20, 8, 8, *[3] * (kind == "colour"))
    plain[0] //= 4  # A dark image stays dark.
    labels = np.arange(20) % 2

    def stored(name, images):
        (root := tmp_path / name).mkdir()
        if kind == "npz":
            np.savez(root / "scan.npz", images=images, labels=labels)
            return root
        if kind in ("arrays", "PIL"):
            images = [*map(Image.fromarray, images)] if kind == "PIL" else images
            return store_given({"scan": (images, labels)}, None)
        if kind == "alpha":
            images = np.stack([images, np.full_like(images, np.iinfo(images.dtype).max)], 3)
        return folder(root, images, "tif" if kind == "tif" else "png")

    deep = stored("deep", plain.astype(np.uint16) << bits - 8)
    assert list_data(str(deep)).bit_depth == bits
    assert np.array_equal(pixels(deep), pixels(stored("plain", plain)))


def test_floats_that_were_scaled_as_16_bit_are_refused(tmp_path):
    data = {"scan": (noise(40, 8, 8) * np.float32(16) / 65535, np.arange(40) % 2)}
    with pytest.raises(ValueError, match="reach only 16 of 255"):
        api.train(data, out=tmp_path, **BRIEF)


@pytest.mark.parametrize("bright", [np.s_[3, 0, 0], np.s_[:, 0, 0], np.s_[:24]])
def test_bright_pixels_do_not_black_out_the_rest_and_the_depth_is_recorded(bright, tmp_path):
    images = noise(40, 8, 8).astype(np.uint16) << 4
    images[bright] |= 0xF000 if bright != np.s_[:24] else images[bright] << 4
    data, how = folder(tmp_path / "data", images), BRIEF | {"out": tmp_path / "run"}
    with pytest.raises(ValueError, match=r"nearly black .* --bit-depth 12 to clip those, or 16"):
        api.train(data, **how)
    api.train(data, bit_depth=14, **how)
    run = api.train(data, resume=True, **how | {"rounds": 2})
    assert StoredRun(run).manifest["data"]["bit_depth"] == 14
    assert "read as 14-bit" in "".join(printed(run.folder))


def patients(root, path):
    """Each has a pattern of their own, which says nothing of their class."""
    for patient, body in enumerate(noise(60, 8, 8, below=240)):
        for k, jitter in enumerate(noise(3 + patient % 3, 8, 8, below=16)):
            name = path.format(patient, ("well", "sick")[patient % 2], patient // 2)
            save(root / f"{name}/{k}.png", body + jitter)
    return str(root)


@pytest.mark.parametrize(
    ("path", "reading"),
    [
        ("{1}/patient{0}", "class/group"),
        ("{1}/{0:03}", "class/group"),
        ("{1}/Subject_{2}", "class/group"),
        ("{0}/{1}", "group/class"),
        ("patient{2}/{1}", "group/class"),
    ],
)
def test_patients_are_asked_about_and_then_stay_in_one_split(path, reading, tmp_path):
    data = patients(tmp_path, path)
    with pytest.raises(InputError, match=f"--folders domain/class.* --folders {reading},"):
        list_data(data)
    assert len(list_data(data, folders="domain/class").domains) > 1
    listing = list_data(data, folders=reading)
    assert listing.classes == ("sick", "well")
    for seed in range(5):
        users = make_users(listing.domains, make_settings(seed=seed))
        val, train, test = (
            {listing.images[row].parent for user in users for row in getattr(user, split)}
            for split in ("val", "train", "test")
        )
        assert len(val | train | test) == len(val) + len(train) + len(test) == 60
        assert len(test) >= 10 and len(val) >= 6


def test_patients_score_near_chance_and_count_once_in_an_interval(tmp_path):
    data = patients(tmp_path / "data", "{1}/patient{0}")
    # Whole batches, since with small ones the last loss hangs on how a CPU rounds.
    how = BRIEF | {"out": tmp_path / "run", "rounds": 30, "eval_every": 0}
    run = api.train(data, folders="class/group", **how)
    assert run.rounds["clean_loss"].iloc[-1] < 0.1 and run.results["sa"].item() < 80
    assert api.train(data, resume=True, **how).results.equals(run.results)
    (config,) = gather([run.folder]).configs
    assert len(samples(config.finished[0], config.attack)["SA"].pulls) == 12


def test_a_test_image_that_is_also_trained_on_is_left_out(photos, tmp_path):
    listing = list_data(str(photos))
    art, photo = listing.domains
    shutil.copy(listing.images[art.pool[0]], listing.images[photo.test[0]])
    run = api.train(photos, out=tmp_path / "run", **BRIEF)
    assert run.users.groupby("domain")["test_images"].sum().tolist() == [9, 8]
    assert "left out: 1 of 9 in photo" in "".join(printed(run.folder))
    assert api.evaluate(run, backend="local", check_samples=0)["images"].item() == 17
    same = noise(20, 8, 8), np.arange(20) % 2
    with pytest.raises(ValueError, match="every test image of a has the very pixels"):
        api.train({"a": {"train": same, "test": same}}, out=tmp_path / "same", **BRIEF)


def test_always_giving_the_commonest_class_is_marked(tmp_path):
    data = {"clinic": (120 + noise(500, 8, 8, below=16), np.arange(500) % 20 == 0)}
    how = BRIEF | {"at_ratio": 1, "rounds": 4, "batch_size": 32}
    run = api.train(data, out=tmp_path, **how)
    scores = run.results[["sa", "majority_sa", "balanced_ra", "balanced_sa"]].iloc[0]
    assert scores.tolist() == pytest.approx([95, 95, 50, 50])
    lines = printed(tmp_path)
    assert "balanced RA balanced SA" in lines[2] and "95.0† 50.0† 50.0† 95.0†" in lines[4]
    assert any(line.startswith("† No better than always") for line in lines)
