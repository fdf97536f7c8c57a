"""The model that a trial tested, with the BN that each of its users predicts with."""

import json
from dataclasses import dataclass
from typing import Any

import safetensors.numpy
from safetensors import SafetensorError

from fedrbn_ray import _plugins
from fedrbn_ray._errors import InputError
from fedrbn_ray._evaluation.stored_run import StoredRun
from fedrbn_ray._federation.model_facts import model_notes
from fedrbn_ray._federation.propagation import propagate
from fedrbn_ray._federation.recipe import Recipe
from fedrbn_ray._federation.server import drawn
from fedrbn_ray._models.dual_bn import Statistics
from fedrbn_ray._models.network import Arrays
from fedrbn_ray._records import LATER_SETTINGS
from fedrbn_ray._settings.attacks import Choice


@dataclass(frozen=True)
class StoredModel:
    recipe: Recipe
    round: int
    shared: Arrays
    local: list[Arrays]  # By user.
    bn: Statistics
    warnings: list[str]


def tested_bn(run: StoredRun, trial: str, asked: str | None) -> str | None:
    """None for a method with one BN, whatever was asked."""
    tested = [point["test_bn"] for point in run.trials[trial]["points"]]
    if tested[0] is None or not run.trials[trial]["at_users"]:
        return None if tested[0] is None else "clean"
    mixes = any(row["trial"] == trial and row["temperature"] for row in run.results)
    if asked == "adv-uniform" and not mixes:  # Its weights are uniform, or there are none.
        return "adv"
    return asked or ("adv" if "adv" in tested else str(tested[0]))


def model_reference(run: StoredRun, trial: str, choice: Choice) -> str:
    """The model's name. If it is the user's own, it is loaded."""
    stored = run.settings(trial).model
    if not _plugins.is_reference(stored):
        return stored
    if choice.model:
        models = {run.trials[name]["settings"]["model"] for name in run.finished(choice.trial)}
        if len(own := sorted(filter(_plugins.is_reference, models))) > 1:
            raise InputError(f"--model cannot stand for both {own[0]} and {own[1]}; add --trial")
        _plugins.load(choice.model)
        return choice.model
    try:
        _plugins.load(stored, run.directory)
    except InputError as error:
        raise InputError(f"{error}; say where the run's model is now with --model") from None
    return stored


def load_model(
    run: StoredRun, trial: str, choice: Choice, threat_model: str | None = None
) -> StoredModel:
    entry, settings = run.trials[trial], run.settings(trial)
    test_bn, reference = tested_bn(run, trial, choice.test_bn), model_reference(run, trial, choice)
    # All that is left of the method is whether BN is dual, so its own code is not needed.
    changes = {"method": "fatavg-dbn" if test_bn else "fatavg", "model": reference}
    changes["threat_model"] = threat_model or settings.threat_model
    recipe = Recipe.of(settings.model_copy(update=changes), len(run.classes))

    file = f"{entry['folder']}/model.safetensors"
    round_, owners = _weights(run, file, entry["settings"])
    shared, local = (
        owners.get("shared", {}),
        [owners.get(f"user{k}", {}) for k in range(entry["users"])],
    )
    with _plugins.blaming(f"cannot build the model {reference}"):
        f = recipe.network()
    shapes = {name: tuple(tensor.shape) for name, tensor in f.tensors().items()}
    for own in local:
        stored = {name: array.shape for name, array in (shared | own).items()}
        if differ := stored.items() ^ shapes.items():
            raise InputError(f"the run's weights do not fit {reference}, at {min(differ)[0]}")

    at = {int(row["user"]) for row in run.users if row["trial"] == trial and row["role"] == "AT"}
    sources = sorted(at & {k for r in range(round_) for k in drawn(settings, len(local), r + 1)})
    if test_bn == "adv-uniform" and sources:
        mixed = propagate(local, [local[k] for k in sources], f.bn_layers, temperature=None)
        local = [local[k] if k in at else mixed[k] for k in range(len(local))]

    trained_with = entry.get("code", {}).get(settings.model)
    changed = trained_with is not None and trained_with != _plugins.digest_of(reference)
    warnings = [
        f"the code of {reference} is not what it was in training, or Python is another release"
    ] * changed
    bn: Statistics = "adv" if test_bn not in (None, "clean") and sources else "clean"
    return StoredModel(recipe, round_, shared, local, bn, warnings + model_notes(recipe))


def _weights(run: StoredRun, file: str, settings: dict[str, Any]) -> tuple[int, dict[str, Arrays]]:
    content, owners = run.read(file), dict[str, Arrays]()
    path = f"{run.store}/{file.removeprefix('./')}"
    try:
        for key, array in safetensors.numpy.load(content).items():
            owner, name = key.split("/", 1)
            owners.setdefault(owner, {})[name] = array
        # The library gives the metadata of a file, but not of bytes.
        header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        about = json.loads(header["__metadata__"]["fedrbn"])
        round_, trained = about["round"], LATER_SETTINGS | about["settings"]
    except (SafetensorError, KeyError, ValueError):
        raise InputError(f"{path} is damaged") from None
    for name in (
        name for name in settings if name != "data" and trained.get(name) != settings[name]
    ):
        raise InputError(
            f"{path} is another trial's: its {name} is {trained.get(name)}, not {settings[name]}"
        )
    return round_, owners
