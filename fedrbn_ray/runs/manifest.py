"""Reading a manifest, which must have every key that a later step reads."""

import json
from collections.abc import Container, Iterable
from pathlib import PurePath
from typing import Any

from fedrbn_ray.config.schema import Settings
from fedrbn_ray.runs.layout import FORMAT_VERSION, MANIFEST
from fedrbn_ray.runs.migrations import LATER_SETTINGS, with_later_settings
from fedrbn_ray.utils.errors import InputError


def parse_manifest(content: bytes, folder: object) -> dict[str, Any]:
    try:
        manifest: dict[str, Any] = json.loads(content)
        if (found := manifest["format_version"]) > FORMAT_VERSION:
            raise InputError(f"{folder} has format {found}, which needs a newer fedrbn-ray")
        _need([manifest], "command", "space", "created")
        _need([manifest["packages"]], "fedrbn-ray", "torch", "ray")
        _need([manifest["data"]], "fingerprint", "classes", "notes")
        _need(manifest["data"]["domains"].values(), "pool")
        _need(manifest["left_out"], "cause")
        _need(filter(None, [manifest.get("search")]), "space", "draws")
        if not (manifest["trials"] and manifest["data"]["domains"]):
            raise ValueError("it has no trials, or no domains")
        for trial in manifest["trials"].values():
            _need([trial], "status", "users", "at_users")
            _need(trial.get("actors", []), "device")
            _need(filter(None, [trial.get("packages")]), "fedrbn-ray")
            if ".." in (path := PurePath(trial["folder"])).parts or path.is_absolute():
                raise ValueError(f"the folder {path} lies outside the run")
            trial["settings"] = LATER_SETTINGS | trial["settings"]
            for point in trial["points"]:
                point["settings"] = with_later_settings(point["settings"])
            _need(trial["points"], "test_bn")
            _need([each["settings"] for each in [trial, *trial["points"]]], *Settings.names())
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{folder}/{MANIFEST} is not the manifest of a run: {cause}") from None
    return manifest


def _need(holders: Iterable[Container[str]], *keys: str) -> None:
    for key in (key for holder in holders for key in keys if key not in holder):
        raise KeyError(key)
