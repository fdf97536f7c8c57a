"""One user's model as an ordinary network with one BN, in a file that needs none of our code."""

import io
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from fedrbn_ray.attacks.masking import is_random
from fedrbn_ray.config.evaluation import Choice
from fedrbn_ray.evaluation.onnx_file import as_onnx, from_onnx
from fedrbn_ray.evaluation.stored_model import StoredModel, load_model
from fedrbn_ray.federated.user_module import plain_module
from fedrbn_ray.models.copying import copy_module
from fedrbn_ray.models.interface import dtype_of
from fedrbn_ray.runs.reader import StoredRun
from fedrbn_ray.runs.store import Folder
from fedrbn_ray.utils.errors import InputError, require
from fedrbn_ray.utils.files import write_output
from fedrbn_ray.utils.text import listed, printable
from fedrbn_ray.utils.tracebacks import user_code

_LOADERS = {
    ".pt": "torch.load({!r}, weights_only=False)",
    ".pt2": "torch.export.load({!r}).module()",
    ".onnx": "onnxruntime.InferenceSession({!r})",
}
_ALWAYS_THERE = ("torch", "builtins", "_operator", "math")


def _model_of(run: StoredRun, user: int, choice: Choice) -> tuple[str, StoredModel]:
    trial = run.one_trial(choice.trial, user)
    return trial, load_model(run, trial, choice, threat_model="pixel")


def user_module(run: StoredRun, user: int, choice: Choice) -> nn.Module:
    model = _model_of(run, user, choice)[1]
    for warning in model.warnings:
        warnings.warn(warning, stacklevel=3)
    return _single_bn(model, user)


def export_user(run: StoredRun, user: int, choice: Choice, out: Path | None) -> Path:
    if out and out.suffix not in _LOADERS:
        raise InputError(f"--out is {out}, but must end in {' or '.join(_LOADERS)}")
    for package in ("onnxscript", "onnxruntime") if out and out.suffix == ".onnx" else ():
        require(package, "an .onnx file", extra="onnx")
    trial, model = _model_of(run, user, choice)
    side, network = model.spec.settings.image_size, _single_bn(model, user)
    images = torch.rand(3, 3, side, side, dtype=dtype_of(network))

    if not all(parameter.isfinite().all() for parameter in network.parameters()):
        raise InputError(f"poisoning destroyed the model of {trial}, whose weights are not finite")
    if is_random(copy_module(network), images):
        raise InputError("an export could not be checked: the model is random in evaluation mode")
    suffix = out.suffix if out else ".pt"
    try:
        content = _saved(suffix, network, images, model, user)
    except InputError as error:
        if out:
            hint = "; try a .pt2 file" if suffix == ".pt" else ""
            raise InputError(f"{error}{hint}") from None
        content = _saved(suffix := ".pt2", network, images, model, user)
    if not out:
        out = Path(f"user{user}-{choice.test_bn}" if choice.test_bn else f"user{user}")
        if isinstance(run.store, Folder):
            out = run.store.path / run.trials[trial]["folder"] / out
        out = out.with_suffix(suffix)
    write_output(out, content)
    for warning in model.warnings:
        print(f"Warning: {warning}")
    print(f"Wrote user {user}'s model of round {model.round}. Load it with\n")
    print(f"    model = {_LOADERS[suffix].format(str(out))}\n")
    print(f"It takes images of shape (N, 3, {side}, {side}) in [0, 1], and returns the logits of")
    print(f"the classes {printable(listed(run.classes))}, in the order of the run's manifest.")
    return out


def _single_bn(model: StoredModel, user: int) -> nn.Module:
    return plain_module(model.spec, model.shared | model.local[user], model.bn)


def _saved(suffix: str, network: nn.Module, images: Tensor, model: StoredModel, user: int) -> bytes:
    """The file, once it is seen to load, and to compute what the run's evaluation did."""
    file = io.BytesIO()
    with user_code(f"cannot write this model as {suffix}"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if suffix == ".pt":
            torch.save(_traced(network), file)
            loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        elif suffix == ".onnx":
            file.write(as_onnx(network, images))
            loaded = from_onnx(file.getvalue())
        else:
            any_batch = ({0: torch.export.Dim.DYNAMIC},)
            program = torch.export.export(network, (images,), dynamic_shapes=any_batch)
            for node in (n for m in program.graph_module.modules() for n in m.graph.nodes):
                node.meta.pop("stack_trace", None)  # It names files on this machine.
            torch.export.save(program, file)
            loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
        f = model.spec.network()
        f.load(f.place(model.shared | model.local[user]))
        for batch in (images[:1], images[1:]):
            with torch.no_grad():
                ours, theirs = f.fixed(model.bn)(model.spec.inputs(batch, f)), loaded(batch)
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
