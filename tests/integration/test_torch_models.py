import importlib
import os

import pytest

from tests.helpers.environment import import_optional
from tests.helpers.torch_calls import make_tensor, run_with_and_without_migx, run_with_gradient

torch = import_optional("torch")
torchvision = import_optional("torchvision")
MODELS = [
    "fasterrcnn_mobilenet_v3_large_320_fpn",
    "maskrcnn_resnet50_fpn",
    "ssdlite320_mobilenet_v3_large",
    "lraspp_mobilenet_v3_large",
    "googlenet",
]


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_model_matches_pytorch(name, training):
    actual, expected, handled_names = run_with_and_without_migx(
        importlib.import_module("benchmarks.models").make_step(name, training, side=160)
    )
    assert handled_names or (training and "ssd" in name)  # SSD's training step calls no supported operator
    if not training:
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
        return
    torch.testing.assert_close(actual[0], expected[0], rtol=1e-5, atol=1e-5)
    # Rounding flips a few ReLU activations, so the gradients are compared by their norm.
    actual_gradient, expected_gradient = (
        torch.cat([gradient.ravel() for gradient in result[1]]) for result in (actual, expected)
    )
    assert (actual_gradient - expected_gradient).norm() <= 1e-3 * expected_gradient.norm()


@pytest.mark.skipif(not os.environ.get("MIGX_PEERS"), reason="downloads a model; set MIGX_PEERS=1")
def test_pretrained_model_matches_pytorch():
    model = import_optional("timm").create_model("resnet18.a1_in1k", pretrained=True).eval()
    x = make_tensor((1, 3, 224, 224))
    actual, expected, handled_names = run_with_and_without_migx(lambda: run_with_gradient(model, x))
    torch.testing.assert_close(actual, expected)
    assert "max_pool2d_with_indices" in handled_names
