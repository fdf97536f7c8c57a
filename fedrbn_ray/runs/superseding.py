"""Setting aside what a resume is about to replace."""

import json
from collections.abc import Collection, Iterable
from contextlib import suppress

from fedrbn_ray.runs import layout
from fedrbn_ray.runs.files import RunFiles, csv_bytes, csv_rows
from fedrbn_ray.runs.outcomes import with_fewer_examples
from fedrbn_ray.runs.store import Store


def set_aside(files: RunFiles, folder: str, trials: Collection[str]) -> None:
    """Copies the tables there, and takes these trials' attacks off the record."""
    store = files.store
    if layout.MANIFEST not in store.names(folder):  # Or a kill has cut this short before.
        for name in (
            *layout.COLUMNS,
            layout.EVALUATIONS,
            *layout.EVALUATION_DETAILS,
            layout.MANIFEST,
        ):
            if (content := store.read(name)) is not None:
                files.write(f"{folder}/{name}", content)
    for name in (f"{layout.EVALUATED_IMAGES}/{n}" for n in store.names(layout.EVALUATED_IMAGES)):
        # `evaluate` names a damaged one.
        with suppress(ValueError, KeyError, TypeError):
            if json.loads(content := store.read(name) or b"")["target"]["trial"] in trials:
                files.write(f"{folder}/{name}", content)
                store.delete(name)
    for name in (layout.EVALUATIONS, layout.EVALUATION_USERS, layout.EVALUATION_CHECKS):
        rows = [row for row in csv_rows(store.read(name) or b"") if row.get("trial") not in trials]
        if rows:
            store.write(name, csv_bytes(rows[0], rows))
        else:
            store.delete(name)
    store.delete(layout.EVALUATION_FIGURE)


def remove_examples(files: RunFiles, folders: Iterable[str], most: int) -> None:
    """The page goes first: it holds the images too, and only their file shows that it does."""
    for name in (f"{folder}/{layout.OUTCOMES}" for folder in folders):
        if (content := files.store.read(name)) and (fewer := with_fewer_examples(content, most)):
            files.store.delete(layout.REPORT)
            files.write(name, fewer)


def forget_training(store: Store, folder: str) -> None:
    """The checkpoints first, since a trial without weights is taken up again from them."""
    saved = f"{folder}/{layout.CHECKPOINTS}"
    for name in sorted(store.names(saved)):
        store.delete(f"{saved}/{name}")
    for name in (*layout.WEIGHTS, layout.ALPHA, layout.OUTCOMES):
        store.delete(f"{folder}/{name}")
