"""Whether a command continues the run that is stored, or asks for another one."""

import json
import shlex
from collections.abc import Mapping
from typing import Any

from fedrbn_ray.runs.layout import FILE_DIGESTS
from fedrbn_ray.runs.migrations import is_comparable
from fedrbn_ray.utils.errors import InputError

Manifest = Mapping[str, Any]
MAY_CHANGE = ("data", "partition", "rounds")  # Digests speak for the first two.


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


def point_key(point: Manifest, *ignored: str) -> str:
    """Equal for a stored point and a planned one that are the same."""
    read = {k: v for k, v in point["settings"].items() if k not in (*MAY_CHANGE, *ignored)}
    return json.dumps([read, point["test_bn"]], sort_keys=True)


def model_key(settings: Manifest) -> str:
    """Equal for two points that differ at most in how their model is tested."""
    return point_key({"settings": settings, "test_bn": None}, "test_bn")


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
    return frozenset(point_key(point, *ignored) for point in trial["points"])
