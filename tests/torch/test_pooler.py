"""`migx.torch.MultiScaleRoIAlign` against torchvision's."""

import functools

import pytest

import migx
from tests.helpers.arrays import make_random_boxes
from tests.helpers.assertions import capture_outcome
from tests.helpers.environment import import_optional
from tests.helpers.torch_calls import make_tensor, run_with_gradient

torch = import_optional("torch")
torchvision = import_optional("torchvision")


def test_pooler_values_and_gradients_match_torchvision():
    boxes = [torch.from_numpy(make_random_boxes(40, (640, 512), seed=seed)[0]) for seed in (0, 1)]
    boxes = [
        torch.hstack([image_boxes[:, :2], image_boxes[:, :2] + (image_boxes[:, 2:] - image_boxes[:, :2]).abs()])
        for image_boxes in boxes
    ]

    def run_pooler_on_pyramid(pooler_class, x):
        levels = {str(k): x[:, :, :: 2**k, :: 2**k] for k in range(4)}
        return pooler_class(list(levels), 7, 2)(levels, boxes, [(640, 512)] * 2)

    pooler_classes = migx.torch.MultiScaleRoIAlign, torchvision.ops.MultiScaleRoIAlign
    actual, expected = (
        run_with_gradient(functools.partial(run_pooler_on_pyramid, pooler_class), make_tensor((2, 8, 160, 128)))
        for pooler_class in pooler_classes
    )
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def run_pooler(pooler_class, levels, boxes, ratio=2):
    leaves = {str(index): level.detach().requires_grad_() for index, level in enumerate(levels)}
    y = pooler_class(list(leaves), 7, ratio)(leaves, boxes, [(512, 512)] * len(boxes))
    return y, *torch.autograd.grad(y.float().square().sum(), list(leaves.values()))


def assert_pooler_matches(levels, boxes, ratio=2):
    pooler_classes = migx.torch.MultiScaleRoIAlign, torchvision.ops.MultiScaleRoIAlign
    actual, expected = (
        capture_outcome(functools.partial(run_pooler, pooler_class, levels, boxes, ratio))
        for pooler_class in pooler_classes
    )
    if isinstance(expected[0], type):
        assert actual == expected
    else:
        tolerance = 0.1 if torch.is_autocast_enabled("cpu") else 1e-4
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, check_stride=True)


def make_levels(count=4, dtype=torch.float32):
    return [torch.randn(1, 8, 128 >> level, 128 >> level).to(dtype) for level in range(count)]


BOXES = {
    "negative area": [200, 10, 100, 300],
    "both sides negative": [300, 300, 20, 30],
    "no area": [50, 50, 50, 50],
    "NaN": [torch.nan, 10, 100, 300],
    "infinite": [0, 10, torch.inf, 300],
    "huge": [-1e9, -1e9, 1e9, 1e9],
    "canonical": [0, 0, 224, 224],
}


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("name", BOXES)
def test_pooler_matches_torchvision_on_degenerate_boxes(name, memory_format):
    levels = [level.to(memory_format=memory_format) for level in make_levels()]
    ratio = 0 if name == "infinite" else 2  # torchvision crashes on the infinite box with ratio 2
    assert_pooler_matches(levels, [torch.tensor([BOXES[name], [10, 20, 200, 100]]).float()], ratio)


def test_pooler_matches_torchvision_between_two_levels():
    levels, side = make_levels(), torch.tensor(224.0)
    for _ in range(24):
        side = side.nextafter(torch.tensor(0.0))
        assert_pooler_matches(levels, [torch.tensor([[0, 0, side, side]])])


@pytest.mark.parametrize("uses_autocast", [False, True])
@pytest.mark.parametrize("box_dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int64])
@pytest.mark.parametrize("level_dtypes", [[torch.float32] * 2, [torch.bfloat16] * 2, [torch.float32, torch.bfloat16]])
def test_pooler_matches_torchvision_on_mixed_dtypes(level_dtypes, box_dtype, uses_autocast):
    levels = [level.to(dtype) for level, dtype in zip(make_levels(2), level_dtypes, strict=True)]
    with torch.autocast("cpu", enabled=uses_autocast):
        assert_pooler_matches(levels, [torch.tensor([[0, 0, 300, 300], [8, 8, 40, 64]]).to(box_dtype)])


def test_pooler_matches_torchvision_without_boxes():
    assert_pooler_matches(make_levels(), [torch.zeros(0, 4)])


@pytest.mark.parametrize("index", range(2))
def test_pooler_matches_torchvision_on_mixed_memory_formats(index):
    levels, boxes = make_levels(2), [torch.tensor([[0.0, 0, 300, 300], [8, 8, 40, 64]])]
    levels[index] = levels[index].to(memory_format=torch.channels_last)
    assert_pooler_matches(levels, boxes)
    assert_pooler_matches([level[:, :4] for level in levels], boxes)
