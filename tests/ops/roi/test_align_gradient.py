import numpy as np
import pytest
from hypothesis import given

import migx
from tests.helpers.arrays import make_random_array, make_views
from tests.helpers.assertions import (
    DEVICES,
    assert_adjoint,
    assert_close,
    assert_plan_valid,
    assert_same_bits,
    assert_same_on_every_device,
    run_reference,
)
from tests.helpers.environment import import_optional
from tests.helpers.strategies.roi import ROI_MODES, make_roi_call, roi_calls, torchvision_calls


def assert_gradient_close(actual, expected, call):
    """The tolerance scales with the sum of abs(weight * dy), estimated by the gradient of mode "avg"."""
    op = migx.op("roialign_grad", **call.attributes | {"mode": "avg"})
    weights = op.run([np.abs(call.dy).astype("f8"), call.rois, call.index, call.x.astype("f8")])
    assert_close(actual, expected, max(1, weights.max()))


# Below float64, samples that tie in the kernel's arithmetic may not tie in the reference's.
@given(roi_calls(modes=["avg"]) | roi_calls(dtypes=["float64"]).filter(lambda call: min(call.x.shape[2:]) > 1))
def test_matches_ref(isa, call):
    op, *args = call.backward
    assert_gradient_close(op.run(args), run_reference(op, *args), call)


@pytest.mark.parametrize("mode", ROI_MODES[1:])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_max_modes_break_ties_toward_the_first_sample(dtype, mode, isa):
    x = np.random.default_rng(0).integers(-1, 2, (1, 19, 12, 12)).astype(dtype)
    rois = np.array([[0, 0, 8, 8], [-3, 2.5, 5, 14.5], [4, 4, 5, 5]], np.float32)
    args = make_random_array((3, 19, 2, 2), dtype), rois, np.zeros(3, int), x
    op = migx.op("roialign_grad", mode=mode, output_height=2, output_width=2, sampling_ratio=8)
    assert_close(op.run(args), run_reference(op, *args))


@given(roi_calls(dtypes=["float64"]))
def test_gradient_is_the_adjoint_of_the_forward_pass(isa, call):
    (forward, *inputs), (backward, *args) = call.forward, call.backward
    assert_adjoint(forward.run(inputs), call.x, backward.run(args), call.dy)


@given(torchvision_calls)
def test_matches_torchvision(call):
    torch, torchvision = import_optional("torch"), import_optional("torchvision")
    op, *args = call.backward
    x = torch.tensor(call.x, requires_grad=True)
    boxes = torch.from_numpy(np.hstack([call.index[:, None], call.rois]).astype(np.float32))
    y = torchvision.ops.roi_align(x, boxes, op.bins, op.spatial_scale, op.sampling_ratio, op.aligned)
    y.backward(torch.from_numpy(call.dy))
    assert_gradient_close(op.run(args), x.grad.numpy(), call)


@pytest.mark.parametrize("is_channels_last", [False, True])
@pytest.mark.parametrize("mode", ROI_MODES)
@pytest.mark.parametrize(("shape", "count"), [((2, 20, 30, 50), 30), ((2, 3, 40, 200), 2)])
def test_plan_is_valid_and_result_is_device_independent(shape, count, mode, is_channels_last, isa):
    op, *args = make_roi_call(
        shape, count, (7, 5), 5, channels_last_flags=(is_channels_last,) * 2, mode=mode, sampling_ratio=2
    ).backward
    assert_same_on_every_device(op, *args)
    for device in DEVICES[1:]:
        assert_plan_valid(op, args, device, row_operand="input")


@pytest.mark.parametrize("mode", ROI_MODES)
def test_result_is_independent_of_memory_layout(mode):
    _, x, rois, index, dy = make_roi_call((2, 18, 11, 13), 6, (3, 4))
    expected = migx.roi_align_grad(dy, rois, index, x, 1.0, mode=mode)
    for dy_view, x_view in zip(make_views(dy).values(), reversed(make_views(x).values()), strict=True):
        assert_same_bits(migx.roi_align_grad(dy_view, rois, index, x_view, 1.0, mode=mode), expected)


def test_nan_propagates_only_within_its_support(isa):
    call = make_roi_call((1, 5, 20, 24), 6, (4, 5), 1, sampling_ratio=1)
    call.dy[:, :, 1, 2] = np.nan
    op, *args = call.backward
    assert_close(op.run(args), run_reference(op, *args))


def test_no_boxes_give_zeros():
    x = make_random_array((2, 3, 4, 5))
    assert_same_bits(migx.roi_align_grad(np.zeros((0, 3, 2, 2), "f4"), [], [], x, 1.0), np.zeros_like(x))


def test_dy_must_match():
    with pytest.raises(migx.ShapeError, match=r"\(dy\): expected shape \(R, C, 2, 2\) with R = 1, C = 3"):
        migx.roi_align_grad(make_random_array((1, 4, 2, 2)), [[0, 0, 1, 1]], [0], make_random_array((1, 3, 5, 5)), 1.0)


def test_stride_of_a_length_1_bin_axis_is_ignored():
    dy, x = make_random_array((1, 1, 50, 32)).transpose(1, 3, 2, 0), make_random_array((1, 32, 8, 8))
    actual, expected = (migx.roi_align_grad(gradient, [[0, 0, 7, 7]], [0], x, 1.0) for gradient in (dy, dy.copy()))
    assert_same_bits(actual, expected)


@pytest.mark.parametrize("mode", ROI_MODES[:2])
def test_thousands_of_overlapping_boxes_sum_accurately(mode):
    dy = np.full((3000, 1, 7, 7), 0.1, "f4")
    rois = np.tile(np.float32([0, 0, 3, 3]), (3000, 1))
    x = make_random_array((1, 1, 4, 4))
    op = migx.op("roialign_grad", mode=mode, output_height=7, output_width=7)
    single_box_gradient = run_reference(op, dy[:1], rois[:1], np.zeros(1, int), x)
    np.testing.assert_allclose(op.run([dy, rois, np.zeros(3000, int), x]), 3000 * single_box_gradient, rtol=1e-5)
    assert_same_on_every_device(op, dy, rois, np.zeros(3000, int), x)


@pytest.mark.parametrize("mode", ["max", "max_interpolated"])
def test_sample_outside_the_map_does_not_receive_the_gradient_of_a_nan(mode, isa):
    x, dy = np.full((1, 1, 1, 1), np.nan, np.float32), np.ones((1, 1, 1, 1), np.float32)
    assert migx.roi_align_grad(dy, [[-4, 0, 2, 1]], [0], x, 1.0, 2, mode=mode).item() == 1


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("channel_count", [1, 16])
def test_gradients_of_many_bins_sum_accurately(channel_count, mode, isa):
    x, dy = np.ones((1, channel_count, 1, 1), np.float32), np.full((1, channel_count, 1, 50_000), 0.1, np.float32)
    np.testing.assert_allclose(migx.roi_align_grad(dy, [[0, 0, 1, 1]], [0], x, 1.0, 1, mode=mode), 5000, rtol=1e-5)
