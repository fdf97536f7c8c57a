"""The model that a trial tested, with the BN that each of its users predicts with."""

from dataclasses import dataclass

from fedrbn_ray.config.evaluation import Choice
from fedrbn_ray.federated.spec import TrialSpec
from fedrbn_ray.methods.fedrbn import propagate_uniformly
from fedrbn_ray.models.arrays import Arrays
from fedrbn_ray.models.dual_bn import Statistics
from fedrbn_ray.models.quirks import ModelQuirks
from fedrbn_ray.runs.layout import MODEL
from fedrbn_ray.runs.migrations import is_comparable
from fedrbn_ray.runs.reader import StoredRun
from fedrbn_ray.runs.weights import read_weights
from fedrbn_ray.utils import plugins
from fedrbn_ray.utils.errors import InputError
from fedrbn_ray.utils.paths import ShortPaths
from fedrbn_ray.utils.tracebacks import user_code


@dataclass(frozen=True)
class StoredModel:
    spec: TrialSpec
    round: int
    shared: Arrays
    local: dict[int, Arrays]
    bn: Statistics
    warnings: list[str]


def tested_bn(run: StoredRun, trial: str, asked: str | None) -> str | None:
    """None for a method with one BN, whatever was asked."""
    tested = [point["test_bn"] for point in run.trials[trial]["points"]]
    if tested[0] is None or not run.trials[trial]["at_users"]:
        return None if tested[0] is None else "clean"
    mixes = any(row["temperature"] is not None for row in run.tested[trial].scores)
    if asked == "adv-uniform" and not mixes:  # Its weights are uniform, or there are none.
        return "adv"
    return asked or ("adv" if "adv" in tested else str(tested[0]))


def model_reference(run: StoredRun, trial: str, choice: Choice) -> str:
    """The model's name. If it is the user's own, it is loaded."""
    stored = run.settings(trial).model
    if not plugins.is_reference(stored):
        return stored
    if choice.model:
        models = {run.trials[name]["settings"]["model"] for name in run.finished(choice.trial)}
        if len(own := sorted(filter(plugins.is_reference, models))) > 1:
            raise InputError(f"--model cannot stand for both {own[0]} and {own[1]}; add --trial")
        plugins.load(choice.model)
        return choice.model
    try:
        plugins.load(stored, run.directory)
    except InputError as error:
        raise InputError(f"{error}; say where the run's model is now with --model") from None
    return stored


def code_digest(run: StoredRun, trial: str, choice: Choice) -> str | None:
    """Of the user's own model, as it is now."""
    if not plugins.is_reference(reference := model_reference(run, trial, choice)):
        return None
    stored: str = run.trials[trial].get("code", {}).get(run.settings(trial).model, "")
    # The attacks on record go by the stored one.
    older = stored and not is_comparable(stored) and not choice.model
    return stored if older else plugins.plugin(reference).digest


def load_model(
    run: StoredRun, trial: str, choice: Choice, threat_model: str | None = None
) -> StoredModel:
    entry, settings = run.trials[trial], run.settings(trial)
    test_bn, reference = tested_bn(run, trial, choice.test_bn), model_reference(run, trial, choice)
    # All that is left of the method is whether BN is dual, so its own code is not needed.
    changes = {"method": "fatavg-dbn" if test_bn else "fatavg", "model": reference}
    # Likewise of a poisoning: that the model may have been destroyed.
    changes["poisoning"] = "none" if settings.poisoning == "none" else "non-finite"
    changes["threat_model"] = threat_model or settings.threat_model
    quirks = ModelQuirks.stored(entry)
    spec = TrialSpec.of(settings.model_copy(update=changes), len(run.classes), quirks=quirks)

    content, path = run.read(trial, MODEL), f"{run.store}/{run.path(trial, MODEL)}"
    state = read_weights(content, path, settings, entry["users"], entry["unseen_users"])
    shared, local = state.shared, state.local
    with user_code(f"cannot build the model {reference}"):
        f = (spec := spec.for_stored((shared | local[0]).keys())).network()
    shapes = {name: tuple(tensor.shape) for name, tensor in f.tensors().items()}
    for own in local.values():
        stored = {name: array.shape for name, array in (shared | own).items()}
        if differ := stored.items() ^ shapes.items():
            raise InputError(f"the run's weights do not fit {reference}, at {min(differ)[0]}")

    at = {row["user"] for row in run.tested[trial].users if row["role"] == "AT"}
    sources = sorted(at & state.trained)
    if test_bn == "adv-uniform":
        local = propagate_uniformly(f.bn_layers, local, sources, sorted(local.keys() - at))

    warnings = []
    if entry.get("code", {}).get(settings.model) not in (None, code_digest(run, trial, choice)):
        changed = "is not what it was in training, or Python is another release"
        warnings.append(f"the code of {ShortPaths([reference])(reference)} {changed}")
    bn: Statistics = "adv" if test_bn not in (None, "clean") and sources else "clean"
    return StoredModel(spec, state.round, shared, local, bn, warnings)
