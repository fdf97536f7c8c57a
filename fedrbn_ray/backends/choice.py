"""From `--backend` to a back end."""

from collections.abc import Sequence
from contextlib import ExitStack

from fedrbn_ray.backends.base import Backend
from fedrbn_ray.backends.local import LocalBackend
from fedrbn_ray.config.schema import Launch, Settings


def open_backend(launch: Launch, stack: ExitStack, judged: Sequence[Settings] = ()) -> Backend:
    """ASHA stops trials if there are `judged` settings, which are the space's extremes."""
    if launch.backend == "local":
        return LocalBackend(launch, asha=bool(judged))
    from fedrbn_ray.backends.ray.backend import RayBackend  # The local one never imports Ray.

    return RayBackend(launch, stack, judged)
