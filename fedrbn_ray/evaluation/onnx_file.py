"""A network as ONNX, from `images` to `logits`, for any number of images."""

import logging
from collections.abc import Callable
from unittest import mock

import torch
from torch import Tensor, nn


def as_onnx(network: nn.Module, images: Tensor) -> bytes:
    # It would warn of every optional package that is missing.
    with mock.patch.object(logging.getLogger("torch.onnx"), "handlers", [logging.NullHandler()]):
        program = torch.onnx.export(
            network,
            (images,),
            input_names=["images"],
            output_names=["logits"],
            dynamic_shapes=({0: "batch"},),
            dynamo=True,
            verbose=False,
        )
    assert program
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Its stack trace names files on this machine.
    return bytes(program.model_proto.SerializeToString())


def from_onnx(content: bytes) -> Callable[[Tensor], Tensor]:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    return lambda x: torch.from_numpy(session.run(["logits"], {"images": x.numpy()})[0])
