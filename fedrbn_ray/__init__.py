"""Federated adversarial robustness experiments on Ray.

The public interface is the commands, their flags, the files that they write, `load_results` and
`fedrbn_ray.api`. Every module whose name starts with an underscore is private, and may change.
"""

import os as _os
import typing as _typing

if _typing.TYPE_CHECKING:
    import pandas

__all__ = ["load_results"]


def load_results(folder: str | _os.PathLike[str]) -> "pandas.DataFrame":
    """A run folder's `results.csv`: a row for each finished trial and test-time BN.

    Raises ValueError if the folder holds no readable run.
    """
    from fedrbn_ray._reports import reading  # Late, so that every command need not load pandas.

    return reading.load_results(folder)
