"""The choice of a back end."""

import platform
from collections.abc import Sequence
from contextlib import ExitStack

from fedrbn_ray.backends.base import Backend
from fedrbn_ray.backends.local import LocalBackend
from fedrbn_ray.config.launch import Launch
from fedrbn_ray.config.schema import Settings
from fedrbn_ray.utils.errors import InputError


def open_backend(launch: Launch, stack: ExitStack, judged: Sequence[Settings] = ()) -> Backend:
    """ASHA stops trials if there are `judged` settings, which are the space's extremes."""
    if platform.system() not in ("Linux", "Darwin"):
        raise InputError(
            f"training and attacks need Linux or macOS, and this is {platform.system()}; on "
            "Windows, use WSL. Reading runs and making reports need neither"
        )
    if launch.actors and launch.max_actors and launch.actors > launch.max_actors:
        raise InputError(f"--actors is {launch.actors}, but --max-actors only {launch.max_actors}")
    if launch.backend == "local":
        return LocalBackend(launch, asha=bool(judged))
    from fedrbn_ray.backends.ray.backend import RayBackend  # The local one never imports Ray.

    return RayBackend(launch, stack, judged)
