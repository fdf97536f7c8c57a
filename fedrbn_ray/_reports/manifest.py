"""A stored manifest, as this release would have written it."""

import json
from collections.abc import Container
from pathlib import PurePath
from typing import Any

from fedrbn_ray._errors import InputError
from fedrbn_ray._records import FORMAT_VERSION, LATER_SETTINGS, LATER_SETTINGS_READ, MANIFEST


def parse_manifest(content: bytes, folder: object) -> dict[str, Any]:
    try:
        manifest: dict[str, Any] = json.loads(content)
        if (found := manifest["format_version"]) > FORMAT_VERSION:
            raise InputError(f"{folder} has format {found}, which needs a newer fedrbn-ray")
        _need(manifest, "command", "left_out")
        _need(manifest["data"], "fingerprint", "classes", "domains", "notes")
        if not manifest["trials"]:
            raise ValueError("it has no trials")
        for trial in manifest["trials"].values():
            _need(trial, "status", "folder", "users", "at_users")
            if ".." in (folder_ := PurePath(trial["folder"])).parts or folder_.is_absolute():
                raise ValueError(f"the folder {folder_} lies outside the run")
            trial["settings"] = LATER_SETTINGS | trial["settings"]
            for point in trial["points"]:
                point["settings"] |= lacking_settings(point["settings"])
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{folder}/{MANIFEST} is not the manifest of a run: {error}") from None
    return manifest


def _need(holder: Container[str], *keys: str) -> None:
    for key in keys:
        if key not in holder:
            raise ValueError(f"it lacks {key!r}")


def lacking_settings(names: Container[str]) -> dict[str, Any]:
    return {name: value for name, value in LATER_SETTINGS_READ.items() if name not in names}
