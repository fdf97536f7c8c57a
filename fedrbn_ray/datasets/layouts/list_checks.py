"""What text lists must agree on: a photo is in one split, and a label means one class."""

from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

from fedrbn_ray.datasets.files import plain
from fedrbn_ray.datasets.layouts.list_file import Line
from fedrbn_ray.utils.errors import InputError
from fedrbn_ray.utils.grouping import grouped


def check_listed_once(lines: Sequence[Line]) -> None:
    first: dict[Path, Line] = {}
    for line in lines:
        if (other := first.setdefault(line.photo, line)) is not line:
            raise InputError(
                f"{line.photo} is listed twice ({other}, and {line}), so it could be both "
                "trained and tested on; keep it in one place, or move one of the lists away"
            )


def check_own_domain(name: str, lines: Sequence[Line], names: Collection[str], root: Path) -> None:
    for folder, line in {line.photo.parent: line for line in reversed(lines)}.items():
        above = {plain(part) for part in folder.parts[len(root.parts) : -1]}
        if plain(name) not in above and (others := [n for n in names if plain(n) in above]):
            raise InputError(
                f"{line} is a photo of {others[0]}, in a list of {name}; correct the line, or the "
                "name of the list"
            )


def class_folders(lines: Sequence[Line]) -> dict[str, str] | None:
    """Returns each label's class folder, or None if the photos are not filed by class."""
    pairs: dict[tuple[str, str], Line] = {}
    filed = False
    for of_file in grouped(lines, lambda line: line.file):
        keys = [(line.photo.parts[-2], line.label) for line in of_file]
        pairs = dict(zip(keys, of_file, strict=True)) | pairs
        filed = filed or _mostly_paired(Counter(keys))
    if not filed:
        return None
    by_folder: dict[str, Line] = {}
    by_label: dict[str, Line] = {}
    for (folder, label), line in pairs.items():
        for other in (by_folder.setdefault(folder, line), by_label.setdefault(label, line)):
            if other is not line:
                raise InputError(
                    f"labels and class folders disagree: {other} gives {other.photo.parts[-2]!r} "
                    f"the label {other.label}, and {line} gives {folder!r} the label {label}; "
                    "correct the list, or download it again"
                )
    return {label: folder for folder, label in pairs}


def _mostly_paired(counts: Counter[tuple[str, str]]) -> bool:
    """A few wrong lines must be refused, and not taken for folders that mean something else."""
    labels: dict[str, str] = {}
    for (folder, label), _ in counts.most_common():
        if folder not in labels and label not in labels.values():
            labels[folder] = label
    return len(labels) > 1 and sum(counts[pair] for pair in labels.items()) > counts.total() * 2 / 3
