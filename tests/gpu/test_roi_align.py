"""RoiAlign and its gradient, against `ref` and through each interface."""

import numpy as np
import pytest
from hypothesis import given, settings

import migx
from tests.helpers.arrays import as_tuple, channels_last, make_random_array, make_random_boxes
from tests.helpers.assertions import assert_close, run_reference
from tests.helpers.environment import import_optional
from tests.helpers.gpu import compile_kernels, download, run_on_gpu, run_operator, to_gpu, torch
from tests.helpers.strategies.roi import ROI_MODES, make_roi_call, roi_calls

# The interpreter computes with NumPy, which warns about the boxes that are not finite.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
few_examples = settings(max_examples=settings().max_examples // 8)

SCALES = (1 / 32, 1 / 64)
LEVELS = [make_random_array((2, 3, size, size), seed=size) for size in (8, 4)]
ROIS, INDICES = [[10.3, 20, 200, 150], [-300, -400, 600, 700]], [1, 0]


def is_small(call):
    """The interpreter runs one block and one sample at a time."""
    return call.x[:, 0].size < 600 and call.attributes["sampling_ratio"] < 9


def assert_matches_ref(op, *args):
    results = as_tuple(run_operator(op, [*map(to_gpu, args)]))
    for actual, expected, cpu_result in zip(
        results, as_tuple(run_reference(op, *args)), as_tuple(op.run(args)), strict=True
    ):
        assert_close(download(actual), expected, np.abs(expected.astype("f8")).max(initial=1))
        assert actual.is_contiguous() == cpu_result.flags.c_contiguous


@few_examples
@given(roi_calls().filter(is_small))
def test_forward_matches_ref(call):
    assert_matches_ref(*call.forward)


@few_examples
@given(roi_calls(modes=["avg"]).filter(is_small))
def test_gradient_matches_ref(call):
    assert_matches_ref(*call.backward)


@pytest.mark.parametrize(
    ("shape", "box_count", "bins", "dtype", "box_dtype"),
    [
        ((1, 130, 3, 5), 1, (2, 17), "bfloat16", "float32"),  # several blocks of channels and of bins
        ((1, 2, 6, 40), 2, (2, 2), "float16", "float16"),  # a planar map that is read without a copy
        ((1, 2, 5, 6), 2, (2, 2), "float64", "int32"),
        ((1, 2, 5, 6), 0, (2, 2), "float32", "float32"),
        ((1, 2, 0, 6), 2, (2, 2), "float32", "float32"),
    ],
)
def test_edge_cases_match_ref(shape, box_count, bins, dtype, box_dtype):
    call = make_roi_call(shape, box_count, bins, 2, dtype, box_dtype=box_dtype, sampling_ratio=1, spatial_scale=0.3)
    assert_matches_ref(*call.forward)
    assert_matches_ref(*call.backward)


@pytest.mark.parametrize("mode", ROI_MODES)
def test_samples_outside_the_map_are_skipped(mode):
    rois = np.array([[-200.3, 0, 2.2, 1], [1, 0.5, 2, 1e3], [1, 0, 1e30, 1]], "f4")
    call = make_roi_call((1, 2, 3, 4), 3, (1, 2), mode=mode)._replace(rois=rois)
    assert_matches_ref(*call.forward)
    if mode == "avg":
        assert_matches_ref(*call.backward)


def test_invalid_boxes_give_nan_and_no_gradient(monkeypatch):
    monkeypatch.setattr("migx.gpu.roi_align._SCANNED_BOX_COUNT", 4)
    rois = np.array(
        [[0, 0, 3, 3]] * 4 + [[0, np.nan, 3, 3], [0, 0, np.inf, 3], [-3e38, 0, 3e38, 3], [1, 1, 4, 3]], "f4"
    )
    call = make_roi_call((2, 2, 4, 5), 8, (2, 2))._replace(rois=rois, index=np.array([1, -1, 2, 1 << 32, 0, 0, 0, 1]))
    valid_call = call._replace(rois=rois[::7], index=call.index[::7], dy=call.dy[::7])
    y = run_on_gpu(*call.forward)
    assert np.isnan(y[1:7]).all()
    assert_close(y[::7], run_reference(*valid_call.forward))
    assert_close(run_on_gpu(*call.backward), run_reference(*valid_call.backward))


def test_nan_spreads_only_through_nonzero_weights():
    call = make_roi_call((1, 1, 4, 4), 1, (2, 2))._replace(rois=np.array([[1, 1, 3, 3]], "f4"))
    call.x[0, 0, 2, 2] = call.dy[0, 0, 1, 1] = np.nan
    for op, *args in call.forward, call.backward:
        assert np.isnan(run_on_gpu(op, *args)).sum() == 1


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_levels_change_at_the_same_area_as_on_the_cpu(dtype):
    scales = (1 / 8, 1 / 16, 1 / 16, 1 / 32, 1 / 32)
    min_areas = import_optional("migx.gpu.roi_levels").find_min_areas(scales, (224.0, 4), np.dtype(dtype))[[1, 3]]
    rois = np.array([[0, 0, area, 1] for area in [*np.nextafter(min_areas, 0), *min_areas, -1]], dtype)
    args = *[np.full((1, 1, 1, 8000), level, "f4") for level in range(5)], rois, np.zeros(5, int)
    op = migx.op("multiscale_roialign", spatial_scales=scales, sampling_ratio=1)
    assert run_on_gpu(op, *args).ravel().tolist() == op.run(args).ravel().tolist() == [0, 1, 1, 3, 0]


def test_pyramid_matches_ref():
    levels, boxes = [channels_last(LEVELS[0]), LEVELS[1]], make_random_boxes(4, (256, 256), 2)
    boxes[0][1] = ROIS[1]
    attributes = {"spatial_scales": SCALES, "output_height": 2, "output_width": 3}
    assert_matches_ref(migx.op("multiscale_roialign", **attributes), *levels, *boxes)
    dy = make_random_array((4, 3, 2, 3))
    assert_matches_ref(migx.op("multiscale_roialign_grad", **attributes), dy, *boxes, *levels)


@pytest.mark.parametrize("box_source", ["tensors", "lists", "empty lists"])
def test_functions_take_and_return_tensors(box_source):
    def call_functions(convert):
        rois, indices = ([], []) if box_source == "empty lists" else (ROIS, INDICES)
        if box_source == "tensors":
            rois, indices = convert(np.pad(np.array(rois, "f4"), [(0, 0), (1, 0)]))[:, 1:], convert(np.array(indices))
        levels = [convert(level.astype("f2"))[:, ::2] for level in LEVELS]
        y = migx.roi_align(levels[1], rois, indices, 2, SCALES[1], 1)
        return (
            y,
            migx.roi_align_grad(y, rois, indices, levels[1], SCALES[1], 1),
            migx.multiscale_roi_align(levels, rois, indices, 2, SCALES, 1),
            *migx.multiscale_roi_align_grad(y, rois, indices, levels, SCALES, 1),
        )

    for actual, expected in zip(call_functions(to_gpu), call_functions(np.asarray), strict=True):
        assert torch.is_tensor(actual)
        assert_close(download(actual), expected)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_custom_operators_run_on_the_gpu(memory_format, monkeypatch):
    migx_torch = import_optional("migx.torch")

    def run_with_gradient(convert):
        levels = [convert(level).contiguous(memory_format=memory_format).requires_grad_() for level in LEVELS]
        boxes = convert(np.array(ROIS, "f4")), convert(np.array(INDICES))
        y = migx_torch.roi_align(levels[1], *boxes, 2, SCALES[1], 1)
        y = y * migx_torch.multiscale_roi_align(levels, *boxes, 2, SCALES, 1)
        return y.detach(), *torch.autograd.grad(y.sum(), levels)

    expected = run_with_gradient(torch.from_numpy)
    monkeypatch.setattr("migx.torch.operators.execution.is_gpu_tensor", torch.is_tensor)
    monkeypatch.setattr("migx.torch.operators.execution.get_cache_entry", None)  # the CPU's path would call it
    torch.testing.assert_close(run_with_gradient(to_gpu), expected, check_device=False, check_stride=True)


def test_the_gradient_of_a_maximum_is_rejected():
    with pytest.raises(migx.ProgramError, match=r"roialign_grad.* has no GPU kernel"):
        run_on_gpu(*make_roi_call((1, 1, 4, 4), 1, (2, 2), mode="max").backward)


def test_kernels_compile():
    calls = (
        "[(migx.op('roialign', mode=mode), np.zeros((1, count, 2, 2), dtype), np.zeros((1, 4), dtype),"
        " np.zeros(1, int)) for mode, count, dtype in [('avg', 16, 'f2'), ('max', 1, 'f8')]]"
        " + [(migx.op('roialign_grad'),"
        " np.zeros((1, 16, 1, 1), 'f4'), np.zeros((1, 4), 'f4'), np.zeros(1, int), np.zeros((1, 16, 2, 2), 'f4'))]"
    )
    assert compile_kernels(calls) == {"copy_to_channels_last", "pool_boxes", "build_box_tables", "gather_box_gradients"}
