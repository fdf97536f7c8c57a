import onnxruntime
import pytest
import torch
from torch.testing import assert_close

from fedrbn_ray import api


@pytest.mark.slow
@pytest.mark.parametrize("model", ["small", "resnet18"])
def test_onnxruntime_gives_the_stored_models_logits(model, digits, tmp_path):
    flags = {"users_per_domain": 2, "rounds": 2, "max_train": 16, "attack_steps": 1, "lr": 0.01}
    flags["image_size"] = 28
    run = api.train(digits, out=tmp_path / "run", model=model, backend="local", **flags)
    session = onnxruntime.InferenceSession(api.export(run, 1, out=tmp_path / "user.onnx"))
    for count in (1, 5):
        images = torch.rand(count, 3, 28, 28, generator=torch.Generator().manual_seed(0))
        (logits,) = session.run(None, {"images": images.numpy()})
        assert_close(torch.tensor(logits), run.model(1)(images), rtol=1e-4, atol=1e-4)
    assert not torch.allclose(
        torch.tensor(logits), run.model(1, test_bn="clean")(images), atol=1e-3
    )
