"""A stored manifest, as this release would have written it."""

import json
from collections.abc import Container
from typing import Any

from fedrbn_ray._errors import InputError
from fedrbn_ray._records import FORMAT_VERSION, LATER_SETTINGS, LATER_SETTINGS_READ, MANIFEST


def parse_manifest(content: bytes, folder: object) -> dict[str, Any]:
    try:
        manifest: dict[str, Any] = json.loads(content)
        if (found := manifest["format_version"]) > FORMAT_VERSION:
            raise InputError(f"{folder} has format {found}, which needs a newer fedrbn-ray")
        for trial in manifest["trials"].values():
            trial["settings"] = LATER_SETTINGS | trial["settings"]
            for point in trial["points"]:
                point["settings"] |= lacking_settings(point["settings"])
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{folder}/{MANIFEST} is not the manifest of a run: {error}") from None
    return manifest


def lacking_settings(names: Container[str]) -> dict[str, Any]:
    return {name: value for name, value in LATER_SETTINGS_READ.items() if name not in names}
