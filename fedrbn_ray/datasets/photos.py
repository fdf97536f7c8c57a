"""Decoding photos into the pixels that a viewer would show."""

import io
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
from numpy.typing import NDArray
from PIL import Image, ImageOps

from fedrbn_ray.datasets.dataset import resize
from fedrbn_ray.datasets.files import reading_as
from fedrbn_ray.utils.errors import InputError
from fedrbn_ray.utils.grouping import grouped

# Pillow goes by content, and would hand PostScript under a photo's name to an interpreter.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # Phones make such.
_AT_ONCE = 256  # Bounds the decoded images that wait in memory.


@dataclass(frozen=True, slots=True)
class Embedded:
    """A photo whose bytes are in a Parquet file, which may be far larger than memory."""

    file: Path
    column: str
    group: int
    row: int  # Within its row group.

    def __str__(self) -> str:
        return f"row {self.row} of row group {self.group} in {self.file}"


def decode_all(images: Sequence[Any], size: int) -> Iterator[tuple[int, NDArray[np.uint8]]]:
    """Each image's place and pixels, in an order that reads each row group once."""

    def row_group(place: int) -> tuple[Path, str, int] | None:
        image = images[place]
        return (image.file, image.column, image.group) if isinstance(image, Embedded) else None

    def one(image: Any, cells: Sequence[Any]) -> NDArray[np.uint8]:
        if isinstance(image, np.ndarray):
            return resize(image, size)
        return decode(image, size, cells[image.row] if isinstance(image, Embedded) else None)

    # Pillow decodes and resizes without the interpreter's lock.
    with ThreadPoolExecutor() as pool:
        for places in grouped(range(len(images)), row_group):
            cells = _contents(*group) if (group := row_group(places[0])) else []
            for start in range(0, len(places), _AT_ONCE):
                some = places[start : start + _AT_ONCE]
                decoded = pool.map(one, [images[place] for place in some], repeat(cells))
                yield from zip(some, decoded, strict=True)


def _contents(path: Path, column: str, group: int) -> list[bytes]:
    with reading_as("a Parquet file", path), pq.ParquetFile(path) as file:
        cells = file.read_row_group(group, [column])[column].to_pylist()
    contents = [cell["bytes"] if isinstance(cell, dict) else cell for cell in cells]
    if None in contents:
        raise InputError(
            f"{path} has rows without the image's bytes; save it with the images embedded, or "
            "give the photos' own folder"
        )
    return contents


def decode(photo: Path | Embedded, size: int, content: bytes | None = None) -> NDArray[np.uint8]:
    """Of shape (size, size, 3)."""
    source = photo if isinstance(photo, Path) else io.BytesIO(content or b"")
    try:
        with Image.open(source, formats=_FORMATS) as image:  # Refuses over 179 million pixels.
            return resize(pixels(ImageOps.exif_transpose(image)), size)
    except Exception as error:  # A damaged file can raise nearly anything.
        raise InputError(
            f"cannot decode {photo}: {error}; replace it, or remove it from the data and its lists"
        ) from None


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
