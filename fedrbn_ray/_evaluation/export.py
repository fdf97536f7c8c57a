"""One user's model as an ordinary network with one BN, in a file that torch alone can load."""

import io
import warnings
from collections import OrderedDict
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor, nn

from fedrbn_ray._errors import InputError
from fedrbn_ray._evaluation.stored_model import StoredModel, load_model
from fedrbn_ray._evaluation.stored_run import StoredRun
from fedrbn_ray._federation.model_facts import model_notes
from fedrbn_ray._files import write_output
from fedrbn_ray._models.dual_bn import bn_layers
from fedrbn_ray._plugins import blaming
from fedrbn_ray._settings.attacks import Choice
from fedrbn_ray._storage.store import Folder
from fedrbn_ray._text import listed, printable

_LOADERS = {
    ".pt": "torch.load({!r}, weights_only=False)",
    ".pt2": "torch.export.load({!r}).module()",
}
_ALWAYS_THERE = ("torch", "builtins", "_operator", "math")


class _Normalize(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x * 2 - 1


def export_user(run: StoredRun, user: int, choice: Choice, out: Path | None) -> Path:
    if out and out.suffix not in _LOADERS:
        raise InputError(f"--out is {out}, but must end in {' or '.join(_LOADERS)}")
    trial, *others = run.finished(choice.trial)
    if others:
        raise InputError(f"name one trial with --trial: {listed([trial, *others])}")
    if user not in range(users := run.trials[trial]["users"]):
        raise InputError(f"--user is {user}, but the users are 0 to {users - 1}")
    model = load_model(run, trial, choice, threat_model="pixel")
    for note in model_notes(model.recipe):
        raise InputError(f"an export could not be checked: {note}")
    side, network = model.recipe.settings.image_size, _single_bn(model, user)
    images = torch.rand(3, 3, side, side, dtype=next(network.parameters()).dtype)

    suffix = out.suffix if out else ".pt"
    try:
        content = _saved(suffix, network, images, model, user)
    except InputError as error:
        if out:
            raise InputError(f"{error}{'; try a .pt2 file' * (suffix == '.pt')}") from None
        content = _saved(suffix := ".pt2", network, images, model, user)
    if not out:
        folder = (
            run.store.path / run.trials[trial]["folder"]
            if isinstance(run.store, Folder)
            else Path()
        )
        out = folder / f"user{user}{f'-{choice.test_bn}' * bool(choice.test_bn)}{suffix}"
    write_output(out, content)
    for warning in model.warnings:
        print(f"Warning: {warning}")
    print(f"Wrote user {user}'s model of round {model.round}. Load it with\n")
    print(f"    model = {_LOADERS[suffix].format(str(out))}\n")
    print(f"It takes images of shape (N, 3, {side}, {side}) in [0, 1], and returns the logits of")
    print(f"the classes {printable(listed(run.classes))}, in the order of the run's manifest.")
    return out


def _single_bn(model: StoredModel, user: int) -> nn.Module:
    module = model.recipe.architecture()
    state = {
        name: torch.tensor(array) for name, array in (model.shared | model.local[user]).items()
    }
    with torch.no_grad():
        for name, tensor in chain(module.named_parameters(), module.named_buffers()):
            if name in state:
                tensor.copy_(state[name])
    for name, layer in bn_layers(module).items():
        layer.running_mean, layer.running_var = (
            state[f"{name}.{model.bn}_{moment}"] for moment in ("mean", "var")
        )
    layers = OrderedDict(normalize=_Normalize(), network=module)
    if model.recipe.settings.normalize == "none":
        del layers["normalize"]
    return nn.Sequential(layers).to(memory_format=torch.contiguous_format).eval()


def _saved(suffix: str, network: nn.Module, images: Tensor, model: StoredModel, user: int) -> bytes:
    """The file, once it is seen to load, and to compute what the run's evaluation did."""
    file = io.BytesIO()
    with blaming(f"cannot write this model as {suffix}"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if suffix == ".pt":
            torch.save(_traced(network), file)
            loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        else:
            any_batch = ({0: torch.export.Dim.DYNAMIC},)
            torch.export.save(
                torch.export.export(network, (images,), dynamic_shapes=any_batch), file
            )
            loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
        f = model.recipe.network()
        f.load(f.place(model.shared | model.local[user]))
        for batch in (images[:1], images[1:]):
            with torch.no_grad():
                ours, theirs = f.fixed(model.bn)(model.recipe.inputs(batch, f)), loaded(batch)
            if not (ours - theirs).abs().max() <= 1e-3 * ours.abs().max():
                raise InputError(f"as {suffix}, this model would give other logits than in the run")
    return file.getvalue()


def _traced(network: nn.Module) -> nn.Module:
    """Tracing leaves torch's own layers, and code that calls them."""
    traced = torch.fx.symbolic_trace(network)
    calls = [node.target for node in traced.graph.nodes if node.op == "call_function"]
    for needed in (*calls, *map(type, traced.modules())):
        if (needed.__module__ or "builtins").partition(".")[0] not in _ALWAYS_THERE:
            raise InputError(f"as .pt, this model would need {needed.__module__} in order to load")
    return traced.eval()
