"""Opening a run for training: a new folder, or a stored one and what a resume does again in it."""

import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from fedrbn_ray.runs import layout
from fedrbn_ray.runs.files import RunFiles
from fedrbn_ray.runs.folder import RunFolder
from fedrbn_ray.runs.jobs import stored_jobs
from fedrbn_ray.runs.layout import CHECKPOINT, CHECKPOINTS, MANIFEST, OUTCOMES, RESULT, ROUND_LOG
from fedrbn_ray.runs.manifest import new_manifest
from fedrbn_ray.runs.migrations import upgrade
from fedrbn_ray.runs.outcomes import with_fewer_examples
from fedrbn_ray.runs.records import Trial
from fedrbn_ray.runs.result import file_digest
from fedrbn_ray.runs.resuming import changed_code, check_continues, same_code
from fedrbn_ray.runs.store import Folder, Store
from fedrbn_ray.runs.writer import RunWriter
from fedrbn_ray.utils.errors import InputError, StorageError

_OF_A_COMMAND = ("created", "arguments", "directory", "packages", "code", "hardware")


class Resume(NamedTuple):
    rerun: Collection[str] = ()  # The trials that start anew.
    same_code: bool = False
    most_examples: int | None = None  # If the command says how many images a trial may keep.
    say: Callable[[str], object] = print
    before_removing: Callable[[], None] = lambda: None  # Of a result, or of example images.


def check_usable(store: Store, resume: bool = False) -> None:
    if isinstance(store, Folder) and os.path.isfile(store.path):  # noqa: PTH113 (never raises)
        raise InputError(f"--out {store} is not a folder")
    try:
        names = store.names()
    except StorageError as error:
        raise InputError(f"cannot use --out: {error}") from None
    held = [name for name in layout.OURS if name in names]
    if held and not (resume and MANIFEST in names):
        hint = "pass --resume, or " if MANIFEST in names else f"put its {MANIFEST} back, or "
        raise InputError(
            f"--out {store} already holds a run (it has {held[0]}); {hint}choose another folder"
        )


def open_run(
    files: RunFiles,
    trials: Sequence[Trial],
    about: dict[str, Any],
    resume: Resume | None = None,
    still_ours: Callable[[], bool] = lambda: True,
) -> RunWriter:
    """Returns the run's writer. If a resume is refused, nothing has been written."""
    store, asked = files.store, new_manifest(about, trials)
    check_usable(store, bool(resume))
    if not (resume and MANIFEST in store.names()):
        return RunWriter(files, asked, trials, {}, {}, still_ours)

    run = RunFolder(store, repair=True)
    stored_jobs(run)  # Refuses a damaged one now, which would empty the attacks' tables.
    done = finished_trials(run, asked["trials"], resume)
    manifest = _resumed_manifest(run, asked, done, resume)
    rounds = {name: rows for name, rows in run.round_rows.items() if name not in resume.rerun}
    upgrade(store, run.manifest)
    if any(_loses_its_result(run, name, resume) for name in run.trials.keys() - done):
        _keep_a_copy(run, folder := f"before-resume-{len(manifest['resumed'])}")
        resume.say(f"Resuming: the results so far are kept in {folder}/")
    for name in resume.rerun:
        resume.before_removing()
        _forget_training(store, manifest["trials"][name])
    if resume.most_examples is not None:
        _remove_examples(run, resume.most_examples, resume)
    if not isinstance(store, Folder) and (log := store.read(layout.LOG)):
        files.write(layout.LOG, log)
    results = {name: result for name, result in run.tested.items() if name not in resume.rerun}
    return RunWriter(files, manifest, trials, results, rounds, still_ours)


def finished_trials(run: RunFolder, asked: dict[str, Any], resume: Resume) -> set[str]:
    """Returns the trials whose result is what is asked for, with all of its files intact."""
    done = set()
    for name, result in run.tested.items():
        if name in asked and name not in resume.rerun and result.answers(asked[name]):
            found = {file: run.find(run.path(name, file)) for file in result.files}
            lost = [f for f, c in found.items() if not c or file_digest(c) != result.files[f]]
            saved = [each for each in _checkpoints(run, name) if each <= result.settings["rounds"]]
            lost += [ROUND_LOG] if len(run.round_rows[name]) < max(saved, default=0) else []
            if lost:
                resume.say(f"Note: {lost[0]} of {name} is gone or damaged, so it is made again")
            else:
                done.add(name)
    return done


def _resumed_manifest(
    run: RunFolder, asked: dict[str, Any], done: set[str], resume: Resume
) -> dict[str, Any]:
    stored, entries, code = run.manifest, asked["trials"], asked["code"]
    saved = {name: _checkpoints(run, name) for name in run.trials.keys() - done}
    trained = {name: _rounds_trained(run, name, rounds) for name, rounds in saved.items()}
    for name in trained.keys() & run.tested.keys() & entries.keys():
        rounds = run.tested[name].settings["rounds"]
        if rounds == entries[name]["settings"]["rounds"] and rounds in saved[name]:
            del trained[name]  # It is only tested again, whatever an extension has trained.
    check_continues(stored, asked, trained, run.store)
    same = same_code(stored, code, resume.same_code)
    for name, old in stored["trials"].items():
        if name in done:
            entries[name] = run.trials[name] | {"points": entries[name]["points"]}
            if changed_code(entries[name], code, same):
                apart = "stays apart without --rerun or --same-code"
                resume.say(f"Note: {name} finished before its code changed, and {apart}")
        elif old["status"] == "stopped":
            entries[name] = old
        elif name not in resume.rerun:
            if saved[name] and (part := changed_code(old, code, same)):
                raise InputError(
                    f"--resume cannot continue {name}: the code of {part} has changed; pass "
                    f"--rerun {name}, or --same-code if the change cannot alter a result"
                )
            entries[name] |= {key: old[key] for key in ("started", "notices") if key in old}
    resumed = [*stored.get("resumed", []), {key: asked.get(key) for key in _OF_A_COMMAND}]
    changed = {key: asked.get(key) for key in ("format_version", "left_out", "example_images")}
    return stored | changed | {"trials": entries, "resumed": resumed, "same_code": same}


def _checkpoints(run: RunFolder, trial: str) -> list[int]:
    names = run.store.names(run.path(trial, CHECKPOINTS))
    return [int(found[1]) for found in map(CHECKPOINT.fullmatch, names) if found]


def _rounds_trained(run: RunFolder, trial: str, checkpoints: list[int]) -> int:
    """After a kill, a bucket's checkpoints may be ahead of its record of the rounds."""
    tested = run.tested[trial].settings["rounds"] if trial in run.tested else 0
    return int(max([tested, *checkpoints, *(row["round"] for row in run.round_rows[trial])]))


def _loses_its_result(run: RunFolder, trial: str, resume: Resume) -> bool:
    """Returns False if an earlier resume set out to replace it, and so has kept a copy."""
    entry, result = run.manifest["trials"][trial], run.tested.get(trial)
    if not result:
        return bool(entry["status"] == "finished")
    return trial in resume.rerun or result.answers(entry)


def _keep_a_copy(run: RunFolder, folder: str) -> None:
    """Copies what the tables are made of, and the tables, but no weights and no images."""
    if MANIFEST in run.store.names(folder):  # A kill came before this resume was on record.
        return
    names = [*layout.COLUMNS, layout.EVALUATION_FIGURE]
    for trial in run.trials:
        names += [run.path(trial, RESULT)] if trial in run.tested else []
        names += [run.path(trial, ROUND_LOG), *run.attack_files(trial)]
    for name in (*names, MANIFEST):
        if (content := run.store.read(name)) is not None:
            run.store.write(f"{folder}/{name}", content)


def _forget_training(store: Store, entry: dict[str, Any]) -> None:
    """Deletes the checkpoints first, since a trial without a result goes on from them."""
    saved = sorted(store.names(layout.trial_file(entry, CHECKPOINTS)))
    for name in (*(f"{CHECKPOINTS}/{name}" for name in saved), RESULT, *layout.OF_A_TRIAL):
        store.delete(layout.trial_file(entry, name))


def _remove_examples(run: RunFolder, most: int, resume: Resume) -> None:
    resume.before_removing()  # The page holds the images too.
    for trial in run.trials:
        content, result = run.find(path := run.path(trial, OUTCOMES)), run.tested.get(trial)
        if not (content and result and result.files.get(OUTCOMES) == file_digest(content)):
            run.store.delete(path)  # It belongs to no result.
        elif fewer := with_fewer_examples(content, most):
            run.store.write(path, fewer)
            result = replace(result, files=result.files | {OUTCOMES: file_digest(fewer)})
            run.store.write(run.path(trial, RESULT), result.to_bytes())
