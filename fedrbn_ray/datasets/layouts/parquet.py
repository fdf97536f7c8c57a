"""Hugging Face's image sets, as Parquet shards such as `data/train-00000-of-00002.parquet`."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fedrbn_ray.datasets.dataset import DomainImages, Split
from fedrbn_ray.datasets.files import visible
from fedrbn_ray.datasets.layouts.official_splits import (
    TEST,
    TRAIN,
    WHOLE,
    is_split,
    official,
    split_of,
)
from fedrbn_ray.datasets.layouts.parquet_file import read_shard
from fedrbn_ray.datasets.layouts.published_set import PublishedSet, set_name
from fedrbn_ray.datasets.listing import check_not_a_split
from fedrbn_ray.utils.errors import InputError
from fedrbn_ray.utils.grouping import grouped

_SHARD = re.compile(r"(.*?)-?(\d+)-of-(\d+)(?:-[0-9a-f]+)?")
_Splits = dict[str, list[Path]]


def read_parquet(folder: Path) -> list[PublishedSet]:
    sets: dict[str, _Splits] = defaultdict(lambda: defaultdict(list))
    for entry in visible(folder):
        if entry.is_dir() and is_split(entry.name):  # The Hub's own conversion: train/0000.parquet
            for file in filter(_is_parquet, visible(entry)):
                sets[""][split_of(entry.name)[1]].append(file)
        elif _is_parquet(entry):
            name, split = split_of(_unnumbered(entry))
            sets["" if name.isdecimal() else name][split].append(entry)
    # Any others, such as `extra` or `art_holdout`, are splits of a set that has a training split.
    for name in [name for name, splits in sets.items() if TRAIN in splits]:
        sets.get(name, {}).pop(WHOLE, None)
        for other in [other for other in sets if other != name]:
            if not name or (re.match(rf"{re.escape(name)}[ ._-]", other) and WHOLE in sets[other]):
                del sets[other]
    return [each for name, splits in sets.items() for each in _domains(name, folder, splits)]


def _is_parquet(path: Path) -> bool:
    return path.suffix.lower() == ".parquet" and path.is_file()


def _unnumbered(file: Path) -> str:
    shard = _SHARD.fullmatch(file.stem)
    return shard[1] if shard else file.stem


def _check_one_name(split: str, files: list[Path]) -> None:
    def name(file: Path) -> str:
        return file.parent.name if is_split(file.parent.name) else _unnumbered(file)

    if split != WHOLE and len(names := grouped(files, name)) > 1:
        raise InputError(
            f"{names[0][0]} and {names[1][0]} are both the {split} split; move one of them away"
        )


def _check_shards(files: list[Path]) -> None:
    shards = [(file, match) for file in files if (match := _SHARD.fullmatch(file.stem))]
    if not shards:
        return
    first, match = shards[0]
    numbers = [int(each[2]) for _, each in shards]
    if len(set(numbers)) < len(files) or len(grouped(shards, lambda shard: shard[1][3])) > 1:
        raise InputError(f"{first} lies among shards of another upload; keep those of one")
    start = int(max(numbers) == int(match[3]))  # Some tools count from 1.
    if len(numbers) < int(match[3]):
        absent = min(set(range(start, start + len(numbers) + 1)) - set(numbers))
        name = f"{first.stem[: match.start(2)]}{absent:0{len(match[2])}}-of-{match[3]}.parquet"
        raise InputError(f"{first.with_name(name)} is missing; download it")


def _domains(prefix: str, folder: Path, files: _Splits) -> Iterator[PublishedSet]:
    name, every = prefix or set_name(folder), [file for each in files.values() for file in each]
    if TRAIN not in files and set(files) != {WHOLE}:
        raise InputError(f"{every[0]} has no training split beside it; download that too")
    if set(files) == {WHOLE}:
        check_not_a_split(name, every[0])
    parts: dict[str, dict[str, list[Split]]] = defaultdict(lambda: defaultdict(list))
    first, notes = None, []
    for split, paths in files.items():
        _check_one_name(split, paths)
        _check_shards(paths)
        shards = [read_shard(path, may_lack_labels=split == TEST) for path in paths]
        if split not in (TRAIN, WHOLE) and not any(shard.split for shard in shards):
            notes.append(f"the {split} split has no labels, so {paths[0]} is left out")
            continue
        for shard in shards:
            first = first or shard
            if shard.split is None:
                raise InputError(f"{shard.path} has no labels, only -1; use a labelled set")
            if (shard.classes, shard.domains is None) != (first.classes, first.domains is None):
                raise InputError(
                    f"{shard.path} and {first.path} differ in their classes or columns; "
                    "download both again"
                )
            if shard.domains is None:
                parts[name][split].append(shard.split)
                continue
            for domain in np.unique(shard.domains).tolist():
                parts[domain][split].append(shard.split.take(shard.domains == domain))
    assert first
    for domain, pieces in parts.items():
        splits = {split: Split.joined(each) for split, each in pieces.items()}
        if not splits.keys() & {TRAIN, WHOLE}:
            raise InputError(
                f"the domain {domain} has no training images in {folder}; filter its rows out"
            )
        (pool, test), remarks = official(domain, splits)
        images = DomainImages(pool.shuffled(domain) if len(splits) > 1 else pool, test)
        yield PublishedSet("Parquet", domain, images, every, first.classes, notes + remarks)
