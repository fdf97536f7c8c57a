"""`--init-from`: reading a run, a file or published weights, and fitting them to the model."""

import hashlib
import pickle
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from fedrbn_ray.config.catalogue import MODELS, TIMM
from fedrbn_ray.config.schema import Settings
from fedrbn_ray.federated.initial_weights import InitialWeights, plain_name
from fedrbn_ray.federated.spec import TrialSpec
from fedrbn_ray.models import zoo
from fedrbn_ray.models.arrays import Arrays
from fedrbn_ray.models.handling import Handling
from fedrbn_ray.models.interface import NORMALIZATIONS, Normalization
from fedrbn_ray.runs.layout import MANIFEST, TRIALS, USERS
from fedrbn_ray.runs.reader import StoredRun
from fedrbn_ray.runs.weights import read_weights
from fedrbn_ray.utils.errors import InputError
from fedrbn_ray.utils.files import expanded
from fedrbn_ray.utils.plugins import is_reference
from fedrbn_ray.utils.text import from_cell, listed
from fedrbn_ray.utils.tracebacks import user_code

_NESTS = ("state_dict", "model_state_dict", "model", "net")
_WRAPPERS = ("module.", "_orig_mod.", "model.")  # DataParallel's, torch.compile's and Lightning's.
_AUXILIARY = ("AuxLogits.", "aux1.", "aux2.")
_COUNT = "num_batches_tracked"


class _Source(NamedTuple):
    arrays: Arrays
    normalization: Normalization | None = None
    # A run knows these too.
    model: str | None = None
    classes: Sequence[str] = ()
    domains: Sequence[str] = ()
    by_user: Sequence[Arrays] = ()


def initial_weights(settings: Settings, classes: Sequence[str]) -> InitialWeights:
    source, given = _read(settings), settings.init_from
    with user_code(f"cannot build the model {settings.model}"):
        module = TrialSpec.of(settings, len(classes)).module()
        head = _head(module, TrialSpec.of(settings, len(classes) + 1).module(), len(classes))
    state = {k: v for k, v in module.state_dict(keep_vars=True).items() if isinstance(v, Tensor)}
    arrays = _unwrapped(source.arrays, state)
    # Tied tensors have several names. A file may have any of them, and we go by the first.
    first = {id(tensor): name for name, tensor in reversed(state.items())}
    arrays = {first[id(state[n])] if n in state else n: array for n, array in arrays.items()}
    shapes = {name: tuple(state[name].shape) for name in state if first[id(state[name])] == name}

    in_head = [name for name in shapes if name.rpartition(".")[0] in head]
    unfit = any(name not in arrays or arrays[name].shape != shapes[name] for name in in_head)
    new = in_head if unfit or list(source.classes or classes) != list(classes) else []
    new += [name for name in shapes if name not in arrays and "lora" in name.lower()]
    known = {*shapes, *dict(module.named_buffers())}
    if problem := _misfit(arrays, shapes, known, new):
        hint = "choose the --model and --image-size that they were trained with"
        if source.model not in (None, settings.model):
            hint = f"its model is {source.model}"
        raise InputError(f"--init-from {given} does not fit {settings.model}: {problem}; {hint}")

    def kept(arrays: Arrays) -> Arrays:
        return {n: a for n, a in arrays.items() if plain_name(n) in known and n not in new}

    arrays, by_user = kept(arrays), [kept(own) for own in source.by_user]
    digest = hashlib.sha256()
    for name, array in (item for each in [arrays, *by_user] for item in sorted(each.items())):
        if not np.isfinite(array).all():
            raise InputError(f"--init-from {given} has a {name} that is not finite")
        digest.update(name.encode() + array.tobytes())
    about = digest.hexdigest(), source.normalization, list(dict.fromkeys(new))
    return InitialWeights(arrays, *about, source.domains, by_user)


def _head(module: nn.Module, wider: nn.Module, num_classes: int) -> set[str]:
    """The layers that grow with the classes, or if none does, the last of their width."""
    shapes = {name: p.shape for name, p in wider.named_parameters()}
    names = [name for name, p in module.named_parameters() if shapes.get(name) != p.shape]
    wide = [name for name, p in module.named_parameters() if p.shape[:1] == (num_classes,)]
    return {name.rpartition(".")[0] for name in names or wide[-1:]}


def _unwrapped(arrays: Arrays, state: Mapping[str, Tensor]) -> Arrays:
    for wrapper in _WRAPPERS:
        if not arrays.keys() & state.keys() and all(name.startswith(wrapper) for name in arrays):
            return _unwrapped({n.removeprefix(wrapper): a for n, a in arrays.items()}, state)
    return arrays


def _misfit(
    arrays: Arrays, shapes: dict[str, tuple[int, ...]], known: set[str], new: list[str]
) -> str | None:
    needed = [name for name in shapes if name not in new and not name.endswith(_COUNT)]
    if lacking := [name for name in needed if name not in arrays]:
        return f"it lacks {listed(lacking, 3)}, and has {listed(list(arrays), 3)}"
    for name in (name for name in needed if arrays[name].shape != shapes[name]):
        return f"its {name} has the shape {arrays[name].shape}, not {shapes[name]}"
    spare = [n for n in arrays if plain_name(n) not in known and not n.endswith(_COUNT)]
    spare = [name for name in spare if not name.startswith(_AUXILIARY)]
    # An old head may have had another name. More than that is another network.
    if len({name.rpartition(".")[0] for name in spare}) > bool(new):
        return f"the model has no place for its {listed(spare, 3)}"
    return None


def _read(settings: Settings) -> _Source:
    given, model = settings.init_from, settings.model
    path, timm = expanded(given), model.startswith(TIMM)
    own = model in MODELS or is_reference(model)
    published = {} if own or timm else zoo.torchvision_weights(model)
    if given == zoo.PRETRAINED and (path / MANIFEST).exists():
        advice = f"write ./{given} for the run, or rename it to get the published weights"
        raise InputError(f"--init-from {given} is also the name of a run here; {advice}")
    if given == zoo.PRETRAINED and own:
        advice = f"choose a torchvision or {TIMM}NAME model, or give a file"
        raise InputError(f"the model {model} has no published weights; {advice}")
    weights = published.get(path.name)
    normalization = weights and zoo.torchvision_normalization(model, weights)
    if given == zoo.PRETRAINED or (given in published and not path.exists()):
        with user_code(f"cannot get the published weights of {model}"):
            if timm:
                module = zoo.timm_model(model, None, settings.image_size, pretrained=True)
                return _Source(_arrays(module.state_dict()))
            return _Source(_arrays(zoo.torchvision_tensors(model, weights)), normalization)
    if "://" in given or path.is_dir():
        return _read_run(given.rstrip("/"), "model.safetensors")
    if not path.exists():
        names = [zoo.PRETRAINED] if timm else [name for name in published if "." not in name]
        advice = ", ".join([*names, "a run's folder or a file of weights"])
        raise InputError(f"--init-from {given} does not exist; give {advice}")
    arrays = _arrays(_read_file(path))
    if all(name.startswith(("shared/", "user")) and "/" in name for name in arrays):
        return _read_run(str(path.absolute().parent), path.name)
    return _Source(arrays, normalization)


def _read_file(path: Path) -> Mapping[str, Any]:
    with user_code(f"cannot read the weights in {path}"):
        try:
            content: Any = (
                safetensors.torch.load_file(path)
                if path.suffix == ".safetensors"
                else torch.load(path, map_location="cpu", weights_only=True)
            )
        except pickle.UnpicklingError:
            raise InputError(
                f"{path} is damaged, or holds objects whose loading would run code; save "
                "model.state_dict() alone, or for an exported model give its run"
            ) from None
    nests = [key for key in _NESTS if isinstance(content, Mapping) and key in content]
    content = content[nests[0]] if len(nests) == 1 else content
    if not (isinstance(content, Mapping) and any(map(torch.is_tensor, content.values()))):
        keys = f", but {listed([*map(str, content)], 6)}" if isinstance(content, Mapping) else ""
        raise InputError(f"{path} holds no state_dict{keys}; save model.state_dict() alone")
    return content


def _arrays(state: Mapping[str, Any]) -> Arrays:
    tensors = {str(k): v for k, v in state.items() if isinstance(v, Tensor)}
    return {
        name: (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
        for name, tensor in tensors.items()
    }


def _read_run(where: str, file: str) -> _Source:
    """`where` is a run of one trial, or a trial's folder in a sweep."""
    root, _, named = where.rpartition(f"/{TRIALS}/")
    is_trial = root and "/" not in named and not (expanded(where) / MANIFEST).exists()
    run = StoredRun(root if is_trial else where)
    trial, *others = run.finished(named if is_trial else None)
    if others:
        advice = f"give one's folder, such as {where}/{TRIALS}/{trial}"
        raise InputError(f"--init-from {where} has {1 + len(others)} trials; {advice}")
    entry, settings = run.trials[trial], run.settings(trial)
    name = f"{entry['folder']}/{file}"
    state = read_weights(run.read(name), f"{where}/{file}", settings, entry["users"])

    def renamed(arrays: Arrays) -> Arrays:
        return {plain_name(n) if ".clean_" in n else n: array for n, array in arrays.items()}

    by_user = [renamed(state.local[k]) for k in range(entry["users"])]
    trained = [by_user[k] for k in sorted(state.trained)]
    mean = {n: np.asarray(np.mean([own[n] for own in trained], 0, float)) for n in by_user[0]}
    domains = {int(row["user"]): row["domain"] for row in run.rows(USERS, trial)}
    normalization = Handling.stored(entry).normalization or NORMALIZATIONS[settings.normalize]
    about = settings.model, run.classes, [str(from_cell(domains[k])) for k in sorted(domains)]
    return _Source(renamed(state.shared) | mean, normalization, *about, by_user)
