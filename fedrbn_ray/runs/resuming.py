"""Matching what a command asks for with a stored run's trials, settings and code."""

import json
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from fedrbn_ray.config.layers import Layer, validate
from fedrbn_ray.config.schema import Settings
from fedrbn_ray.runs.layout import FILE_DIGESTS, MANIFEST
from fedrbn_ray.runs.migrations import MAY_CHANGE, is_comparable
from fedrbn_ray.runs.records import Trial
from fedrbn_ray.utils.errors import InputError

Manifest = Mapping[str, Any]


def as_stored(trials: Sequence[Trial], stored: Mapping[str, Any]) -> list[Trial]:
    """Returns the planned trials, each with the name and the settings that its files have.

    A new axis would otherwise rename it, and a new point could lend it other settings.
    """
    owners = {_point_key(point): name for name, old in stored.items() for point in old["points"]}
    names = [
        next((owners[k] for p in trial.points if (k := _point_key(p._asdict())) in owners), None)
        for trial in trials
    ]
    taken, claims, found = {name.lower() for name in names if name}, Counter(names), []
    for trial, name in zip(trials, names, strict=True):
        if name and claims[name] == 1:
            found.append(replace(trial, name=name, settings=_settings(trial, stored[name])))
        elif trial.name.lower() in taken:
            found.append(replace(trial, name=f"{trial.name}_{len(found)}"))
        else:
            found.append(trial)
    return found


def _settings(trial: Trial, old: Mapping[str, Any]) -> Settings:
    planned = trial.settings.model_dump()
    # A method's own settings are all in its points, unless its code has changed.
    kept = {n: old["settings"][n] for n in Settings.names() if n not in MAY_CHANGE}
    differ = {n: v for n, v in kept.items() if json.dumps(v) != json.dumps(planned[n])}
    if not differ:
        return trial.settings
    ours = {name: planned[name] for name in Settings.names()}
    checked = validate(Settings, [Layer(ours | differ, MANIFEST)])
    return trial.settings.model_copy(update={n: getattr(checked, n) for n in Settings.model_fields})


def check_continues(
    stored: Manifest, asked: Manifest, trained: Mapping[str, int], where: object
) -> None:
    """Refuses a command that lacks a stored trial, or changes more of one than its rounds.

    `trained` has the rounds so far of each trial that has work left. A grid may gain any trials,
    and a search only seeds.
    """
    # As the manifest would hold them: tuples become lists.
    if difference := _difference(stored, json.loads(json.dumps(asked)), trained):
        arguments = [stored, *stored.get("resumed", [])][-1].get("arguments") or []
        last = f" It last ran with: {shlex.join(arguments)}" if arguments else ""
        raise InputError(f"--resume cannot continue {where}: {difference}.{last}")


def _difference(stored: Manifest, asked: Manifest, trained: Mapping[str, int]) -> str | None:
    if stored["command"] != asked["command"]:
        return f"it was made by {stored['command']}, not by {asked['command']}"
    if bool(stored.get("search")) != bool(asked.get("search")):
        return "only one of the two spaces has random axes or early stopping"
    before, now = stored["data"], asked["data"]
    for key in ("domains", "classes"):
        if before[key] != now[key]:
            return f"the data's {key} were {before[key]}, and are now {now[key]}"
    old, new = stored["trials"], asked["trials"]
    for name, trial in old.items():
        rounds, done = trial["settings"]["rounds"], trained.get(name, 0)
        # A setting that is in the name finds no match, so the nearest trial stands in.
        match = new.get(name) or min(new.values(), key=lambda t: len(_changes(trial, t, done)))
        if changes := _changes(trial, match, done):
            return f"for {name}, {', and '.join(changes)}"
        for setting, key in FILE_DIGESTS.items():
            if trial.get(key) != match[key]:
                return f"the content of {setting} {trial['settings'][setting]} has changed"
        if done and not match["extendable"] and match["settings"]["rounds"] != rounds:
            return f"{name} has a schedule or ASHA, so its number of rounds cannot change"
        if name not in new or not _points(trial) <= _points(match):
            return f"the space lacks a point of {name}, and can only grow"
    known = {_points(trial, "seed") for trial in old.values()}
    for name in new.keys() - old.keys() if stored.get("search") else ():
        if _points(new[name], "seed") not in known:
            return f"{name} is new, and differs from its trials by more than the seed"
    if before["fingerprint"] != now["fingerprint"]:
        return "the data's images or labels have changed"
    return None


def _changes(old: Manifest, new: Manifest, rounds_done: int) -> list[str]:
    before = old["settings"] | {"rounds": max(old["settings"]["rounds"], rounds_done)}
    now = new["settings"]
    allowed = {"data"}  # The fingerprint speaks for it.
    if old.get("partition_digest") and new["partition_digest"]:  # As this does.
        allowed.add("partition")
    if now["rounds"] > rounds_done:
        allowed.add("rounds")
    changed = (n for n in now | before if n not in allowed and before.get(n) != now.get(n))
    return [f"{name} was {before.get(name)} and is now {now.get(name)}" for name in changed]


def _point_key(point: Manifest, *ignored: str) -> str:
    """Returns a key that a stored point and a planned one share if they are the same."""
    read = {k: v for k, v in point["settings"].items() if k not in (*MAY_CHANGE, *ignored)}
    return json.dumps([read, point["test_bn"]], sort_keys=True)


def model_key(settings: Manifest) -> str:
    """Returns a key that two points share if they differ only in how their model is tested."""
    return _point_key({"settings": settings, "test_bn": None}, "test_bn")


def same_code(stored: Manifest, now: Mapping[str, str], said: bool) -> dict[str, str]:
    """Returns the digest that each earlier one counts as. One by an older rule cannot differ."""
    digests = (
        item for trial in stored["trials"].values() for item in trial.get("code", {}).items()
    )
    more = {old: now[k] for k, old in digests if k in now and (said or not is_comparable(old))}
    earlier: dict[str, str] = stored.get("same_code", {})
    return earlier | more if said else more | earlier


def changed_code(entry: Manifest, now: Mapping[str, str], same: Mapping[str, str]) -> str | None:
    """Returns a part of the user's own that has changed since the trial ran with it."""
    stored = entry.get("code", {}).items()
    return next((part for part, old in stored if now.get(part) not in (old, same.get(old))), None)


def _points(trial: Manifest, *ignored: str) -> frozenset[str]:
    return frozenset(_point_key(point, *ignored) for point in trial["points"])
