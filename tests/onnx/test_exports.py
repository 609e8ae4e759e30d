"""Models written by PyTorch's TorchScript and Dynamo exporters."""

import numpy as np
import pytest

import migx
from tests.helpers.arrays import make_random_array
from tests.helpers.environment import import_optional
from tests.helpers.onnx_models import record_fallback_runs

torch, torchvision, onnxruntime, _ = map(import_optional, ("torch", "torchvision", "onnxruntime", "onnxscript"))
F = torch.nn.functional
pytestmark = pytest.mark.filterwarnings("ignore")

ROIS = torch.tensor([[0, 1.0, 2, 20, 22], [0, 3, 3, 9, 9]])
CALLS = {
    "roi_align": lambda x, y: torchvision.ops.roi_align(x, ROIS + y.flatten()[0].relu() * 0, 7, 0.5, 2, True),
    "size": lambda x, y: F.interpolate(x, (40, 50), mode="bilinear"),
    "scale": lambda x, y: F.interpolate(x, scale_factor=1.5, recompute_scale_factor=True),
    "top-down": lambda x, y: y + F.interpolate(x, y.shape[-2:], mode="bilinear"),
    "global": lambda x, y: F.adaptive_avg_pool2d(x, 1).flatten(1).sigmoid() * F.adaptive_max_pool2d(x, 1).flatten(1),
    "indices": lambda x, y: F.max_pool2d(x, 2, return_indices=True)[1],
    "segmenter": lambda x, y: F.interpolate(x, scale_factor=2.0, mode="bilinear").argmax(1),
}


class FunctionModule(torch.nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call = call

    def forward(self, x, y):
        return self.call(x, y)


def make_feature_maps(*sides):
    return [torch.from_numpy(make_random_array((1, 4, side, side + 2), seed=side)) for side in sides]


def make_feeds(names, inputs):
    return {name: tensor.numpy() for name, tensor in zip("xy", inputs, strict=True) if name in names}


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_exported_models_parse_and_accept_other_sizes(name, dynamo, tmp_path):
    axes = {value: {2: f"{value}_height", 3: f"{value}_width"} for value in "xy"}
    options = {"dynamic_shapes": axes} if dynamo else {"dynamic_axes": axes, "opset_version": 17}
    path = str(tmp_path / "model.onnx")
    torch.onnx.export(
        FunctionModule(CALLS[name]).eval(),
        (*make_feature_maps(16, 32),),
        path,
        input_names=["x", "y"],
        dynamo=dynamo,
        **options,
    )
    program = migx.parse_onnx(path)
    for inputs in (make_feature_maps(16, 32), *[make_feature_maps(12, 30)] * 3):
        [actual] = program.run(make_feeds(program.get_parameter_names(), inputs))
        np.testing.assert_allclose(actual, CALLS[name](*inputs).numpy(), atol=2e-5, strict=True)


@pytest.mark.parametrize("dynamo", [False, True])
def test_level_merging_scatter_becomes_merge_rows(dynamo, tmp_path):
    pooler, path = torchvision.ops.MultiScaleRoIAlign(["0", "1"], 7, 2), str(tmp_path / "model.onnx")
    model = FunctionModule(
        lambda x, boxes: pooler({"0": x, "1": x[:, :, ::2, ::2]}, [boxes], [(512, 576)]).tanh()
    ).eval()
    inputs = *make_feature_maps(32), torch.tensor([[0, 0, 500, 500.0], [9, 9, 50, 60], [30, 9, 550, 490]])
    torch.onnx.export(model, inputs, path, input_names=["x", "y"], dynamo=dynamo, opset_version=18)
    session = migx.onnx.InferenceSession(path)
    names = [item.name for item in session.program.get_compiled_module() if item.name not in ("get_tuple_elem",)]
    assert [name for name in names if name[0] != "@"] == [
        *("onnxruntime", "roialign", "roialign", "merge_rows"),
        "onnxruntime",
    ]
    for boxes in (inputs[1], inputs[1], inputs[1] / 9, inputs[1].flip(0)):
        [actual] = session.run(None, make_feeds("xy", (inputs[0], boxes)))
        np.testing.assert_allclose(actual, model(inputs[0], boxes).numpy(), atol=2e-5)


@pytest.mark.parametrize("name", ["fasterrcnn_mobilenet_v3_large_320_fpn", "maskrcnn_resnet50_fpn"])
def test_detectors_match_onnx_runtime(name, tmp_path):
    from benchmarks.exports import export_model

    path = str(tmp_path / "model.onnx")
    feeds, session = export_model(name, path, side=160), migx.onnx.InferenceSession(path)
    assert len(session.program.get_main_module().find("merge_rows")) == 1 + name.startswith("mask")
    expected_outputs = onnxruntime.InferenceSession(path).run(None, feeds)
    assert len(expected_outputs[0]) > 3
    for _ in range(3):
        for actual, expected in zip(session.run(None, feeds), expected_outputs, strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=2e-3, strict=True)


class AttentionModule(torch.nn.Module):
    """transformers' attention on two feature maps, with one query for each pixel."""

    def forward(self, x, y):
        from transformers.models.deformable_detr.modeling_deformable_detr import MultiScaleDeformableAttention

        value = torch.cat([x.flatten(2), y.flatten(2)], 2).transpose(1, 2).unflatten(2, (2, 2))
        locations = (value[:, :, :, None, None] * torch.linspace(-1, 1, 6).view(2, 3, 1)).sigmoid()
        sizes, weights = [x.shape[2:], y.shape[2:]], locations.sum(-1)
        return MultiScaleDeformableAttention.forward(self, value, None, sizes, None, locations, weights, 0)


@pytest.mark.parametrize(("is_dynamic", "optimize"), [(False, True), (False, False), (True, True), (True, False)])
def test_exported_deformable_attention_is_fused(is_dynamic, optimize, tmp_path):
    import_optional("transformers")
    path, model, inputs = str(tmp_path / "model.onnx"), AttentionModule().eval(), make_feature_maps(6, 3)
    axes = {value: {2: f"{value}_height", 3: f"{value}_width"} for value in "xy"} if is_dynamic else None
    torch.onnx.export(model, (*inputs,), path, input_names=["x", "y"], dynamic_shapes=axes, optimize=optimize)
    session = migx.onnx.InferenceSession(path)
    fallback_runs = record_fallback_runs(session)
    assert len(session.program.get_main_module().find("deformable_attention")) == 1
    for maps in (inputs, inputs, make_feature_maps(9, 2) if is_dynamic else inputs):
        np.testing.assert_allclose(session.run(None, make_feeds("xy", maps))[0], model(*maps).numpy(), atol=2e-5)
    assert not fallback_runs
