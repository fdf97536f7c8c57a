"""A misspelt hook overrides nothing, and its parent's results would pass for the method's own."""

import inspect

from fedrbn_ray._code_digest import names_used
from fedrbn_ray._errors import unknown
from fedrbn_ray._methods.base import Method

_HOOKS = [name for name in vars(Method) if not name.startswith("_")]


def check_spelling(kind: type[Method]) -> None:
    used = {*_HOOKS, *names_used(kind)}
    settings = {name for base in kind.__mro__ for name in inspect.get_annotations(base)}
    # A base class may well hold helpers for other subclasses.
    for name in (name for name in vars(kind) if not name.startswith("_") and name not in used):
        problem = unknown("hook", name, _HOOKS)
        if name not in settings or "did you mean" in problem:
            raise ValueError(f"{problem}. Nothing uses {name}; to keep it, call it _{name}")
