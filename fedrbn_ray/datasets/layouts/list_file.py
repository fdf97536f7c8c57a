"""One `path label` text list: its lines, and the photos in the data folder that they mean."""

import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from fedrbn_ray.datasets.files import PHOTO, is_photo, plain, reading_as, shared_start, walk
from fedrbn_ray.utils.errors import InputError

# A label is a number or a name. A number with more after it is one of several columns.
_LABEL = r"-?\d+(?:\.0*)?|(?!\d+[\s,;.])\w.*?"
_LINE = re.compile(rf"""\s*"?(.+{PHOTO})"?(?:[\s,;]+"?({_LABEL})"?)?[\s,;]*""", re.IGNORECASE)


class Line(NamedTuple):
    photo: Path
    label: str
    file: Path
    number: int

    def __str__(self) -> str:
        return f"{self.file}, line {self.number}"


class PhotoFolders:
    """A listed path starts wherever its maker kept the photos, so it is matched from its end."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.photos: dict[Path, set[str]] = {}
        self._by_name = defaultdict(list)
        for folder, names in walk(root):
            if photos := set(filter(is_photo, names)):
                self.photos[folder] = photos
                self._by_name[plain(folder.name or root.resolve().name)].append(folder)

    def find(self, listed: str, first: str, file: Path, domain: str) -> Path:
        """Returns the folder that `file` means by `listed`, where it names the photo `first`."""
        parts = [part for part in listed.split("/") if part not in ("", ".", "..")]
        wanted = [plain(part) for part in reversed(parts)]
        if parts:
            candidates = self._by_name[wanted[0]]
        else:
            candidates = [folder for folder, names in self.photos.items() if first in names]
        ranked: dict[tuple[int, ...], list[Path]] = defaultdict(list)
        for folder in candidates:
            have = [plain(part) for part in reversed(folder.relative_to(self.root).parts)]
            same = shared_start([wanted, have])
            # Domains share their classes' names, and often their files' names too.
            other_domain = domain in wanted and domain not in have
            if same == len(have) or (same >= min(2, len(wanted)) and not other_domain):
                named = sum(part in plain(file.stem) for part in have)
                ranked[same, domain in have, folder.is_relative_to(file.parent), named] += [folder]
        best, *others = ranked[max(ranked)] if ranked else [self.root.joinpath(*parts)]
        if others:
            raise InputError(
                f"{file} lists {'/'.join([*parts, first])}, which may be in {best} or in "
                f"{others[0]}; move one of them away, or list longer paths"
            )
        return best


def read_list(file: Path, domain: str, folders: PhotoFolders) -> list[Line]:
    """Returns a list's lines, sorted as folders are, so that their order changes nothing."""
    with reading_as("UTF-8 text", file, "save it as UTF-8"):
        text = file.read_text(encoding="utf-8-sig")
    found: dict[str, Path] = {}
    lines: list[Line] = []
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip(" \t,;") or line.lstrip().startswith("#"):
            continue
        if not (match := _LINE.fullmatch(line)):
            if not lines and not re.search(r"[/\\\d]", line):  # A header.
                continue
            raise InputError(
                f"{file}, line {number}: {line[:80]!r} is not a photo's path and a label; "
                "correct the line, or download the list again"
            )
        listed, _, name = match[1].replace("\\", "/").rpartition("/")
        if listed not in found:
            found[listed] = folders.find(listed, name, file, domain)
        lines.append(Line(found[listed] / name, _label(match[2] or ""), file, number))
    if not lines:
        raise InputError(f"{file} lists no photo; download it again, or move the lists away")
    if bare := [line for line in lines if not line.label or line.label.startswith("-")]:
        if any(line.label for line in lines):
            raise InputError(
                f"{bare[0]}: {bare[0].photo.name} has no label; give it one, or download the "
                "list again"
            )
        lines = [line._replace(label=line.photo.parent.name) for line in lines]
    return sorted(lines, key=lambda line: line.photo.parts)


def _label(text: str) -> str:
    """Spreadsheets write 3 as `3.0`, and some lists as `03`."""
    number = re.fullmatch(r"(\d+)(\.0*)?", text)
    return str(int(number[1])) if number else text
