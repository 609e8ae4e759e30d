"""torchvision's other detection operators under `enable()`, and rotated RoiAlign on tensors."""

import numpy as np
import pytest

import migx
from tests.helpers.arrays import make_random_boxes
from tests.helpers.environment import import_optional
from tests.helpers.onnx_models import make_single_node_model
from tests.helpers.torch_calls import make_tensor, run_with_and_without_migx, run_with_gradient

torch = import_optional("torch")
torchvision = import_optional("torchvision")
roi_heads = import_optional("torchvision.models.detection.roi_heads")


def make_rois(dtype, seed=0):
    corners, indices = make_random_boxes(80, (21, 30), 2, seed, 0.25)
    return torch.from_numpy(np.column_stack([indices, corners])).to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(("name", "options"), [("roi_pool", ()), ("ps_roi_align", (2,)), ("ps_roi_align", (-1,))])
def test_results_and_gradients_match_torchvision(name, options, dtype, memory_format):
    x, rois = make_tensor((2, 84, 21, 30), dtype).to(memory_format=memory_format), make_rois(dtype)
    if name == "roi_pool":
        x = x.round()
        x[0, :2, :9], x[1, 0] = torch.nan, -torch.inf
    elif options == (-1,):
        rois[:, 3:] = rois[:, 1:3] + (rois[:, 3:] - rois[:, 1:3]).abs() + 1.01
    operator = getattr(torch.ops.torchvision, name)
    actual, expected, handled_names = run_with_and_without_migx(
        lambda: (
            *run_with_gradient(lambda x: operator(x, rois, 0.25, 3, 7, *options)[0], x),
            operator(x, rois, 0.25, 3, 7, *options)[1],
        )
    )
    assert handled_names == {name, f"_{name}_backward"}
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, check_stride=True, equal_nan=True)


@pytest.mark.parametrize("name", ["roi_pool", "ps_roi_align"])
def test_backward_passes_fill_no_gradient_for_the_integer_result(name):
    x = make_tensor((2, 84, 21, 30)).requires_grad_()
    with migx.torch.enabled():
        y = getattr(torchvision.ops, name)(x, make_rois(torch.float32), 2, 0.25, *[2] * (name != "roi_pool"))
        dy = torch.ones_like(y)
        with torch.profiler.profile() as profile:
            y.backward(dy)
    names = {event.name for event in profile.events()}
    assert f"torchvision::_{name}_backward" in names
    assert "aten::zeros" not in names


def test_empty_adaptive_boxes_keep_torchvisions_nan():
    x, rois = make_tensor((2, 84, 21, 30)), make_rois(torch.float32)
    rois[0, 1:] = 5
    actual, expected, handled_names = run_with_and_without_migx(lambda: torchvision.ops.ps_roi_align(x, rois, 2, 0.25))
    assert (handled_names, bool(expected.isnan().any())) == (set(), True)
    torch.testing.assert_close(actual, expected, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_rotated_iou_matches_torchvision(dtype):
    boxes = torch.from_numpy(np.random.default_rng(0).uniform([0, 0, 5, 5, -180], [90, 90, 50, 20, 180], (90, 5))).to(
        dtype
    )
    actual, expected, handled_names = run_with_and_without_migx(
        lambda: torchvision.ops.box_iou(boxes[:60:2], boxes[60:], "cxcywhr")
    )
    assert handled_names == {"box_iou_rotated"}
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5, check_stride=True)


@pytest.mark.parametrize("padding", [0, 1])
def test_pasted_masks_match_torchvision(padding):
    masks, corners, original = (
        make_tensor((20, 1, 14, 14)).sigmoid(),
        make_tensor((20, 2), seed=1).abs() * 9,
        roi_heads.paste_masks_in_image,
    )
    boxes = torch.cat([corners, corners + make_tensor((20, 2), seed=2).abs() * 50], 1)
    actual, expected, handled_names = run_with_and_without_migx(
        lambda: roi_heads.paste_masks_in_image(masks, boxes, (50, 70), padding)
    )
    assert (handled_names, roi_heads.paste_masks_in_image) == ({"paste_masks_in_image"}, original)
    torch.testing.assert_close(actual, expected, check_stride=True)


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")
def test_torchscript_compiles_the_original_pasting():
    args = make_tensor((2, 1, 14, 14)), torch.tensor([[1.0, 2, 20, 30], [5, 5, 9, 40]]), (50, 70)
    with migx.torch.enabled():
        scripted = torch.jit._script.script(roi_heads.paste_masks_in_image)
    torch.testing.assert_close(scripted(*args), roi_heads.paste_masks_in_image(*args))


def test_rotated_roi_align_is_an_ordinary_operator():
    x, rois = (
        make_tensor((2, 3, 9, 8), torch.float64).requires_grad_(),
        torch.tensor([[4.2, 3.9, 5, 3, 30], [2, 6, 4, 7, -70]]),
    )
    args = x, rois, torch.tensor([1, 0]), [2, 3], 1.0
    assert torch.autograd.gradcheck(lambda x: migx.torch.roi_align_rotated(x, *args[1:]), x, check_forward_ad=True)
    torch.library.opcheck(torch.ops.migx.roi_align_rotated, (*args, 0, True, False))


def test_max_roi_pool_matches_onnx_runtime():
    onnxruntime, inputs = (
        import_optional("onnxruntime"),
        [make_tensor((2, 9, 21, 30)).numpy(), make_rois(torch.float32).numpy()],
    )
    model, feeds = make_single_node_model("MaxRoiPool", inputs, {"pooled_shape": [3, 7], "spatial_scale": 0.25}, 13)
    model = model.SerializeToString()
    [expected], program = onnxruntime.InferenceSession(model).run(None, feeds), migx.parse_onnx(model)
    program.compile("cpu")
    np.testing.assert_array_equal(program.run(feeds)[0], expected, strict=True)
    np.testing.assert_array_equal(migx.onnx.InferenceSession(model).run(None, feeds)[0], expected, strict=True)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("sampling_ratio", [0, 2])
def test_samples_on_the_limit_match_torchvision(dtype, sampling_ratio):
    x, index = np.ones((1, 49, 20, 30), dtype), np.zeros(60, int)
    boxes = np.array([[3, top, 10, bottom] for top in range(10, 16) for bottom in range(22, 32)], dtype)
    expected = torchvision.ops.ps_roi_align(torch.from_numpy(x), [torch.from_numpy(boxes)], 7, 1.0, sampling_ratio)
    op = migx.op("ps_roi_align", output_height=7, output_width=7, sampling_ratio=sampling_ratio)
    for target in "cpu", "ref":
        np.testing.assert_allclose(migx.get_target(target).kernel(op)([x, boxes, index]), expected, atol=1e-5)


def test_small_rotated_boxes_keep_torchvisions_iou():
    boxes = torch.from_numpy(np.random.default_rng(0).uniform([0, 0, 0.002, 0.002, 0], [0.06] * 4 + [180], (40, 5)))
    actual, expected, handled_names = run_with_and_without_migx(
        lambda: torchvision.ops.box_iou(boxes, boxes, "cxcywhr")
    )
    assert not handled_names
    torch.testing.assert_close(actual, expected)
