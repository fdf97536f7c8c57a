"""What an earlier release stored, as this one would have written it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fedrbn_ray.config.domains import parse_selection, selected, to_column
from fedrbn_ray.config.presets import PRESETS
from fedrbn_ray.config.schema import BUILTIN, MAKES_USERS, Settings, switched_off
from fedrbn_ray.runs.files import Row
from fedrbn_ray.runs.layout import COLUMNS, RESULTS

_DEFAULTS = Settings().model_dump()
# Those that format 1 began without. A run that lacks one ran under its default.
_LATER_COLUMNS = COLUMNS[RESULTS][COLUMNS[RESULTS].index("notes") + 1 :]
LATER_SETTINGS = {name: _DEFAULTS[name] for name in _LATER_COLUMNS if name in _DEFAULTS}
_LATER_OWN: dict[str, dict[str, Any]] = {
    "sfat": {"method.rank": "previous"},
    "calfat": {"method.scale": 1.0, "method.absent": 0},
}
_OLD_PRESETS = {"cifar10-calfat": {"label_skew": "dirichlet"}}


def completed(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A trial's stored settings, with those that came later."""
    return LATER_SETTINGS | _LATER_OWN.get(settings["method"], {}) | dict(settings)


def with_later_settings(read: Mapping[str, Any]) -> dict[str, Any]:
    """For a point or a result, where a setting that is not read is None."""
    lacking = (name for name in LATER_SETTINGS if name not in read)
    # `read` may also be a table's columns.
    method = read["method"] if isinstance(read.get("method"), str) else ""
    unread = switched_off(_DEFAULTS | {"method": method}) | set(Settings.names("method"))
    return {**read} | {name: None if name in unread else _DEFAULTS[name] for name in lacking}


def completed_point(settings: Mapping[str, Any]) -> dict[str, Any]:
    own = _LATER_OWN.get(settings["method"], {})
    return with_later_settings(settings) | {k: v for k, v in own.items() if k not in settings}


def keep_old_defaults(manifest: dict[str, Any]) -> None:
    """A run from before 0.8 goes on as it began, but stores no more of its user's images."""
    if "preset_values" in manifest:
        return
    preset = manifest.setdefault("preset", "quick")
    manifest["preset_values"] = PRESETS[preset] | _OLD_PRESETS.get(preset, {})
    manifest["data"] |= {"bit_depth": 16, "keeps_repeats": True}
    if any(trial["settings"]["data"] != BUILTIN for trial in manifest["trials"].values()):
        manifest["example_images"] = 0


def quote_at_domains(trial: Mapping[str, Any], domains: Sequence[str]) -> None:
    """Release 0.4 wrote `a,b` for that domain too. The trial's own settings tell which it was."""
    names = selected(parse_selection(trial["settings"]["at_domains"]), domains)
    if names and trial["at_users"] and not trial["unseen_users"]:
        for point in trial["points"]:
            point["settings"]["at_domains"] = to_column(names, domains)


def for_every_point(results: Iterable[Row], trials: Mapping[str, Any]) -> list[Row]:
    """Values of a setting that make the same users share a trial, and each gets its own row."""
    rows: dict[tuple[str, ...], Row] = {}
    for row in map(with_later_settings, results):
        points = trials.get(row["trial"], {}).get("points", [])
        asked = [p["settings"] for p in points if p["test_bn"] == (row["test_bn"] or None)]
        merged = [name for name in MAKES_USERS if len({each[name] for each in asked}) > 1]
        if not row["at_domains"]:  # Nobody is AT.
            merged = [name for name in merged if name != "at_domains"]
        elif asked and "at_domains" not in merged:  # As `quote_at_domains` spells it.
            row["at_domains"] = asked[0]["at_domains"]
        for each in asked or [row]:
            values = {name: each[name] for name in merged}
            rows.setdefault((row["trial"], row["test_bn"], *values.values()), row | values)
    return list(rows.values())
