"""Layering: a flag beats the settings file, which beats the space, which beats the preset."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fedrbn_ray.config.domain_readings import Readings, meaning
from fedrbn_ray.config.domains import Selection
from fedrbn_ray.config.files import check_keys, read_mapping
from fedrbn_ray.config.layers import FLAGS, Layer, validate
from fedrbn_ray.config.presets import PRESETS
from fedrbn_ray.config.schema import Launch, Searching, Settings
from fedrbn_ray.config.spaces import MAX_TRIALS, Space, random_axes
from fedrbn_ray.utils.errors import InputError

_LAUNCH = frozenset(Launch.names())


class Request:
    """What `train` or `tune` was asked for, checked as far as it can be without the data."""

    def __init__(
        self,
        flags: dict[str, Any],
        config: Path | None = None,
        space: Space | None = None,
        seeds: int = 1,
        source: str = FLAGS,
    ) -> None:
        self._given, self._seeds, self.source = [Layer(flags, source)], seeds, source
        if config is not None:
            self._given.insert(0, Layer(read_mapping(config), str(config)))
            check_keys(self._given[0].values, Settings.names() + Launch.names(), config)
        given = {key for layer in self._given for key in layer.values}
        self.launch = validate(Launch, self._given, without=given - _LAUNCH)
        if seeds < 1:
            raise InputError(f"--seeds must be 1 or more, not {seeds}")

        # A flag pins its axis, which is then no longer one to search.
        points = space.points if space else [{}]
        self.grid = [{k: v for k, v in point.items() if k not in given} for point in points]
        self.space = space
        self.searching = space.searching if space else Searching()
        size = seeds * sum(self.searching.samples if random_axes(p) else 1 for p in self.grid)
        if size > MAX_TRIALS:
            raise InputError(f"{size:,} trials, and a sweep may have {MAX_TRIALS:,}")
        self._readings: Readings | None = None
        self._resuming = False
        self.notes: set[str] = set()
        self.extremes = self._extremes()
        if seeds > 1 and len({settings.seed for settings in self.extremes[::seeds]}) > 1:
            raise InputError("the space sweeps seed already, so --seeds cannot be added to it")

    def use_domains(self, domains: Sequence[str], resuming: bool) -> None:
        """From here on, `at_domains` is read against the data's own names."""
        self._readings, self._resuming = Readings(domains), resuming
        self.extremes = self._extremes()

    def settings(self, point: dict[str, Any]) -> list[Settings]:
        """A point whose random axes are drawn, with every seed."""
        space = Layer(point, str(self.space.path) if self.space else FLAGS)
        layers = [Layer(PRESETS[self.launch.preset]), space, *self._given]
        settings = validate(Settings, layers, without=_LAUNCH)
        own = self._given if self.space and self.space.builtin else [space, *self._given]
        typed = [layer.values["at_domains"] for layer in own if "at_domains" in layer.values]
        # A preset or a built-in space never means a name.
        if self._readings and typed:
            at_domains = self._read(self._readings, typed[-1])
            settings = settings.model_copy(update={"at_domains": at_domains})
        return [settings.model_copy(update={"seed": settings.seed + n}) for n in range(self._seeds)]

    def _read(self, readings: Readings, typed: Any) -> Selection:
        try:
            return readings.only(typed)
        except InputError:
            if not (self._resuming and (possible := readings.of(typed))):
                raise
        # The command that began a run must resume it. The manifest then refuses any other meaning.
        self.notes.add(f"to resume, at_domains {typed!r} is read as {meaning(possible[0])}")
        return possible[0]

    def _extremes(self) -> list[Settings]:
        """Every point of the grids, with each of its random axes at each of its ends."""
        return [each for point in self.grid for end in _ends(point) for each in self.settings(end)]


def _ends(point: dict[str, Any]) -> list[dict[str, Any]]:
    axes = random_axes(point).items()
    return [
        point | {key: axis.values[place % len(axis.values)] for key, axis in axes}
        for place in range(max((len(axis.values) for _, axis in axes), default=1))
    ]


def resolve(
    flags: dict[str, Any], config: Path | None = None, space: Space | None = None, seeds: int = 1
) -> tuple[Launch, list[Settings]]:
    """The launch options, and the settings of every point of a grid with every seed."""
    request = Request(flags, config, space, seeds)
    return request.launch, request.extremes
