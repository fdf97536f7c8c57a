"""Decoding one photo into the pixels that a viewer would show."""

import warnings
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from fedrbn_ray.datasets.dataset import resize
from fedrbn_ray.utils.errors import InputError

# Pillow goes by content, and would hand PostScript under a photo's name to an interpreter.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # Phones make such.


def decode(path: Path, size: int) -> NDArray[np.uint8]:
    """Of shape (size, size, 3)."""
    try:
        with Image.open(path, formats=_FORMATS) as image:  # Refuses over 179 million pixels.
            return resize(pixels(ImageOps.exif_transpose(image)), size)
    except Exception as error:  # A damaged file can raise nearly anything.
        raise InputError(f"cannot decode {path}: {error}") from None


def pixels(image: Image.Image) -> NDArray[np.uint8]:
    if image.mode.startswith(("I", "F")):  # Pillow would clip these to 255, not scale them.
        levels = np.asarray(image) / (1 if image.mode == "F" else 65535)
        # 32-bit integers hold 16-bit levels from some writers, and 8-bit ones from others.
        unclear = image.mode == "I" and 0 < levels.max() <= 255 / 65535
        if unclear or not 0 <= levels.min() <= levels.max() <= 1:
            raise ValueError("its pixels are not 8-bit, 16-bit or floats in [0, 1]")
        return np.asarray(np.rint(levels * 255), np.uint8)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return np.asarray(image.convert("RGB"))
