"""Decoding photos, and their cache."""

import os
import pickle
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import load_dataset

from fedrbn_ray.datasets.photos import decode_all
from fedrbn_ray.utils.errors import InputError

GREY = (np.arange(64).reshape(8, 8) * 4).astype(np.uint8)
PLAIN = Image.fromarray(GREY)


def decode(path, size):
    return next(decode_all([path], size, 16))[1]


@pytest.mark.parametrize(
    ("image", "suffix"),
    [
        *((PLAIN.convert(mode), "png") for mode in ("L", "LA", "RGB", "RGBA", "P")),
        (PLAIN.convert("CMYK"), "tif"),
        (Image.fromarray(GREY.astype(np.uint16) * 257), "png"),
        (Image.fromarray(GREY / np.float32(255)), "tif"),
    ],
)
def test_every_mode_gives_the_pixels_that_a_viewer_shows(tmp_path, image, suffix):
    image.save(path := tmp_path / f"a.{suffix}")
    assert np.array_equal(decode(path, 8), np.dstack([GREY] * 3))


def test_exif_rotation_is_applied_and_transparency_is_white(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # To be turned clockwise.
    PLAIN.save(tmp_path / "turned.png", exif=exif)
    assert np.array_equal(decode(tmp_path / "turned.png", 8)[..., 0], np.rot90(GREY, -1))
    Image.new("RGBA", (8, 8), (0, 0, 0, 0)).save(tmp_path / "clear.png")
    assert (decode(tmp_path / "clear.png", 4) == 255).all()


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr("fedrbn_ray.datasets.photo_cache.user_cache_path", tmp_path.joinpath)
    return tmp_path / "fedrbn-ray"


def test_photos_are_decoded_once(photos, cache, capsys):
    first = load_dataset(photos)
    assert "Decoding photos: 0 of 90" in capsys.readouterr().out
    assert load_dataset(photos).fingerprint() == first.fingerprint()
    assert capsys.readouterr().out == ""
    assert isinstance(first.images, np.memmap) and first.images.dtype == np.uint8
    assert load_dataset(photos, 16).images.shape == (90, 3, 16, 16)


def test_a_changed_file_is_noticed_even_with_its_old_size_and_date(photos, cache):
    Image.new("RGB", (8, 8), "red").save(path := photos / "art/red/x.bmp")
    before, stat = load_dataset(photos).fingerprint(), path.stat()
    Image.new("RGB", (8, 8), "pink").save(path)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert load_dataset(photos).fingerprint() != before
    assert len(list(cache.glob("photos-*"))) == 1


def test_a_stale_cache_stays_while_a_run_uses_it(photos, cache):
    running = load_dataset(photos)
    (photos / "art/red/0.png").unlink()
    load_dataset(photos)
    assert pickle.loads(pickle.dumps(running)).fingerprint() == running.fingerprint()


def test_integers_beyond_16_bits_are_refused(tmp_path):
    Image.fromarray(GREY.astype(np.int32) << 12).save(tmp_path / "a.tif")
    with pytest.raises(InputError, match="not 8-bit, 16-bit or floats"):
        decode(tmp_path / "a.tif", 8)


def test_a_cache_that_was_cut_short_is_made_again(photos, cache):
    before = load_dataset(photos).fingerprint()
    os.truncate(next(cache.glob("photos-*")), 1000)
    assert load_dataset(photos).fingerprint() == before


def test_a_corrupt_photo_is_named_and_leaves_no_cache(photos, cache):
    os.truncate(photos / "photo/blue/7.png", 200)
    with pytest.raises(InputError, match=r"cannot decode .*photo/blue/7\.png"):
        load_dataset(photos)
    assert not [path for path in cache.iterdir() if path.is_file()]


def test_processes_share_the_mapped_file_and_other_machines_get_the_pixels(photos, cache):
    dataset = load_dataset(photos, 64)
    by_name, by_value = pickle.dumps(dataset), pickle.dumps(dataset.portable())
    assert len(by_name) < dataset.images.nbytes / 100
    assert pickle.loads(by_name).images.filename == dataset.images.filename
    Path(dataset.images.filename).unlink()
    assert pickle.loads(by_value).fingerprint() == dataset.fingerprint()
