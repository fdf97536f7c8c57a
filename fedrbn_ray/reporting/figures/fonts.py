"""Fonts for names that Matplotlib's own cannot draw."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from matplotlib import font_manager
from matplotlib.ft2font import FT2Font

from fedrbn_ray.reporting.configurations import Configuration
from fedrbn_ray.reporting.labels import variant_names
from fedrbn_ray.utils.text import listed, printable

_OURS = "DejaVu Sans"


class Fonts(NamedTuple):
    families: list[str]
    lacking: frozenset[str]  # The characters that none has.


def _names(configs: Sequence[Configuration]) -> list[str]:
    domains = (name for config in configs for name in config.domains)
    names = [*domains, *variant_names(configs).values(), *(c.settings["data"] for c in configs)]
    return [*dict.fromkeys(map(printable, names))]


def fonts_for(configs: Sequence[Configuration]) -> Fonts:
    return _fonts(frozenset("".join(_names(configs))))


def font_warnings(configs: Sequence[Configuration]) -> list[str]:
    lacking = fonts_for(configs).lacking
    names = [name for name in _names(configs) if lacking & {*name}]
    advice = "install one that has its script, such as Noto Sans"
    return [f"no font can draw {listed(names)} in the figures; {advice}"] if names else []


@cache
def _fonts(characters: frozenset[str]) -> Fonts:
    families, lacking = [_OURS], _lacking(font_manager.findfont(_OURS), characters)
    # Not Matplotlib's list, which misses a font that was installed after its first start.
    files = font_manager.findSystemFonts() if lacking else []
    for file in sorted(files, key=lambda file: ("sans" not in file.lower(), len(file), file)):
        with suppress(OSError, RuntimeError):  # A font of bitmaps, say.
            if (left := _lacking(file, lacking)) != lacking:
                font_manager.fontManager.addfont(file)
                families, lacking = [*families, FT2Font(file).family_name], left
    return Fonts(families, lacking)


def _lacking(file: str, characters: Iterable[str]) -> frozenset[str]:
    font = FT2Font(file)
    return frozenset(char for char in characters if not font.get_char_index(ord(char)))
