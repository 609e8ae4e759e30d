import numpy as np
import pytest
from hypothesis import given

import migx
from tests.helpers.arrays import BFLOAT16, DTYPES, FLOAT_DTYPES, channels_last, make_random_array, make_views
from tests.helpers.assertions import (
    assert_adjoint,
    assert_close,
    assert_pooling_matches_ref,
    assert_same_bits,
    assert_same_on_every_device,
    run_reference,
)
from tests.helpers.strategies.pooling import model_poolings, poolings, single_element_poolings


@given(poolings())
def test_matches_ref(isa, call):
    assert_pooling_matches_ref(*call)


@given(poolings(has_long_windows=True))
def test_long_windows_match_ref(isa, call):
    assert_pooling_matches_ref(*call)


@given(model_poolings())
def test_common_model_windows_match_ref(isa, call):
    op, x = call
    assert_pooling_matches_ref(op, x)
    assert_same_on_every_device(op, x)
    if not op.with_indices:
        gradient, dy = migx.op("pooling_grad", **op.reflect()), make_random_array(op.run([x]).shape, seed=1)
        assert_close(gradient.run([dy, x]), run_reference(gradient, dy, x), 4 * op.lengths[0])
        assert_same_on_every_device(gradient, dy, x)


@pytest.mark.parametrize(
    ("shape", "mode", "dtype", "kernel", "stride", "dilation", "input_dilation"),
    [
        ((1, 1, 9011), "average", "f4", 17, 1, 1, 1),
        ((1, 3, 4501), "max", "u1", 31, 1, 1, 1),
        ((1, 1, 2, 3000), "max", "f4", 20, 1, 3, 1),
        ((2, 1, 9011), "average", "f8", 200, 6, 1, 1),
        ((1, 1, 3011), "average", "f8", 90, 2, 1, 3),
    ],
    ids=str,
)
def test_van_herk_on_few_long_signals(shape, mode, dtype, kernel, stride, dilation, input_dilation, isa):
    ones = (1,) * (len(shape) - 3)
    window = {"lengths": kernel, "stride": stride, "dilations": dilation, "in_dilations": input_dilation}
    window = {name: (*ones, value) for name, value in window.items()} | {"padding": (*[0] * len(ones), kernel // 3)}
    op, x = migx.op("pooling", mode=mode, **window), make_random_array(shape, dtype)
    assert op.plan([x]).kernel == "stages(van_herk)"
    y = op.run([x])
    assert_close(y, run_reference(op, x), 4)
    assert_same_on_every_device(op, x)
    if dtype == "f8":
        dy = make_random_array(y.shape, dtype, 1)
        assert_adjoint(y, x, migx.op("pooling_grad", **op.reflect()).run([dy, x]), dy)


def test_input_dilation_and_output_padding():
    x = np.float32([[[1, 2, 3]]])
    values, indices = migx.max_pool(x, 2, in_dilations=3, out_pads=(1, 0), return_indices=True)
    assert values.tolist() == [[[0, 1, -np.inf, 2, 2, -np.inf, 3]]]
    assert indices.tolist() == [[[-1, 0, -1, 1, 1, -1, 2]]]
    assert migx.average_pool(x, 2, in_dilations=2, count_include_pad=True).tolist() == [[[0.5, 1, 1, 1.5]]]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("is_channels_last", [False, True])
def test_max_preserves_the_extreme_values_of_every_dtype(dtype, is_channels_last, isa):
    x = make_random_array((2, 5, 9, 40), dtype)
    if dtype.kind in "iu":
        x[..., 2, 3], x[..., 4:, 20:] = np.iinfo(dtype).max, np.iinfo(dtype).min
    for attributes in ({"lengths": (3, 2), "padding": (3, 0)}, {"dyn_global": True}, {"lengths": (1, 20)}):
        for with_indices in (False, True):
            op = migx.op("pooling", mode="max", with_indices=with_indices, **attributes)
            assert_pooling_matches_ref(op, channels_last(x) if is_channels_last else x)


@pytest.mark.parametrize("pool", [migx.average_pool, migx.max_pool, migx.lp_pool])
@pytest.mark.parametrize("kernel", [3, 40])
def test_result_is_independent_of_memory_layout(pool, kernel):
    x = make_random_array((2, 3, 45, 50))
    for name, view in make_views(x).items():
        contiguous = channels_last(x) if "channels-last" in name else x
        if name == "fortran":  # another order of axes, and so of sums
            assert_close(pool(view, kernel, 2, 1), pool(x, kernel, 2, 1), 8)
            view, contiguous = np.asfortranarray(np.pad(x, [(0, 0)] * 3 + [(2, 1)]))[..., 2:-1], view
        assert_same_bits(pool(view, kernel, 2, 1), pool(contiguous, kernel, 2, 1))


@pytest.mark.parametrize("is_channels_last", [False, True])
@pytest.mark.parametrize(("shape", "kernel"), [((1, 2, 900, 900), 900), ((1, 2, 300_000), 200_000), ((1, 2, 9000), 20)])
@pytest.mark.parametrize("value", [0.7, 3e38])
def test_long_sums_stay_accurate(shape, kernel, value, is_channels_last, isa):
    x = np.full(shape, value, np.float32)
    np.testing.assert_allclose(migx.average_pool(channels_last(x) if is_channels_last else x, kernel), value, rtol=1e-5)


@pytest.mark.parametrize("p", [1, 2, 3, 7, 16, 17])
def test_lp_norms_of_extreme_values(p, isa):
    values = np.array([0, 1e-17, 1e-9, 0.3, 1, 5, 1e9, 1e18, np.inf, np.nan] + [1e-99, 1e100] * (p < 4))
    np.testing.assert_allclose(migx.lp_pool(-values[None, None], 1, p=p)[0, 0], values, rtol=1e-13)
    assert migx.lp_pool(np.float32([[[3e30, 4e30]]]), 2).item() == pytest.approx(5e30)


@pytest.mark.parametrize("dtype", [FLOAT_DTYPES[0], BFLOAT16], ids=str)
@pytest.mark.parametrize("is_channels_last", [False, True])
@pytest.mark.parametrize("kernel", [2, 3, 20, 30])
def test_lp_norm_handles_squares_outside_float32_range_on_every_device(kernel, is_channels_last, dtype, isa):
    scales = np.repeat([1, 1e-44, 1e-30, 0, 1e-20, 1e-10, 1, 1e19, 1e30, 0, 1e-3], 40)
    x = (make_random_array((1, 3, 34, len(scales)), "f8") * scales).astype(dtype)
    op, x = migx.op("pooling", mode="lpnorm", lengths=(kernel, kernel)), channels_last(x) if is_channels_last else x
    actual, expected = op.run([x]).astype("f8"), run_reference(op, x).astype("f8")
    np.testing.assert_allclose(actual, expected, 1e-5 if dtype == np.float32 else 2**-7, 2e-45)
    assert_same_on_every_device(op, x)


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "uint8"])
@pytest.mark.parametrize("mode", ["average", "max", "lpnorm"])
@pytest.mark.parametrize("channel_count", [2, 3, 5, 12, 21, 31])
def test_long_windows_on_a_few_channels_last(channel_count, mode, dtype, isa):
    x = channels_last(make_random_array((2, channel_count, 5, 400), dtype))
    for window in ({"dyn_global": True}, {"lengths": (2, 150), "stride": (1, 140), "padding": (0, 170)}):
        assert_pooling_matches_ref(op := migx.op("pooling", mode=mode, **window), x)
        if channel_count == 3:  # the other counts select it only for some lane counts
            assert "contiguous_reduce" in op.plan([x]).kernel
        assert_same_on_every_device(op, x)


@pytest.mark.parametrize("mode", ["average", "max"])
def test_global_pooling_of_each_small_size(mode, isa):
    for element_count in range(24, 132):
        op, x = migx.op("pooling", mode=mode, dyn_global=True), make_random_array((1, 35, element_count)) - 3
        assert op.plan([x]).kernel == "stages(contiguous_reduce)"
        assert_pooling_matches_ref(op, x)


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "uint8", "int16"])
@pytest.mark.parametrize(
    "mode", [{}, {"mode": "max"}, {"mode": "max", "with_indices": True}, {"mode": "lpnorm"}], ids=str
)
def test_many_small_volumes(mode, dtype, isa):
    op = migx.op("pooling", lengths=(2, 3, 2), stride=(2, 2, 1), padding=(2, 1, 0), **mode)
    x = make_random_array((2, 37, 7, 6, 9), dtype)
    for view in (x, x[:, ::-1, 1:], x[:, :, ::-1], np.broadcast_to(x[:, :, :1], x.shape)):
        assert_pooling_matches_ref(op, view)
    assert_same_on_every_device(op, x)


def test_huge_kernel_and_padding_need_no_memory():
    x = make_random_array((1, 2, 5, 6))
    actual = migx.max_pool(x, 2**30 + 1, padding=2**29)
    np.testing.assert_array_equal(actual, np.broadcast_to(x.max(axis=(2, 3), keepdims=True), x.shape))


def test_indices_in_a_program():
    program = migx.Program()
    module = program.get_main_module()
    x = module.add_parameter("x", migx.Shape("float32", ("N", 2, "H", 8)))
    values, indices = migx.max_pool(x, 2, 2, return_indices=True)
    module.add_return([migx.max_unpool(values, indices, 2, 2), indices])
    assert [shape.lens for shape in program.get_output_shapes()] == [("N", 2, None, 8), ("N", 2, None, 4)]
    data = make_random_array((3, 2, 6, 8))
    restored, flat_indices = program.run({"x": data})
    np.testing.assert_array_equal(restored.flat[flat_indices], data.flat[flat_indices])
    assert np.count_nonzero(restored) == flat_indices.size


@pytest.mark.parametrize("shape", [(0, 3, 5, 5), (2, 0, 5, 5)])
def test_empty_inputs(shape):
    assert migx.max_pool(np.ones(shape), 2).shape == (*shape[:2], 4, 4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kernel_size": 0}, "kernel_size: expected at least 1, got 0"),
        ({"stride": (1, -1)}, "stride: expected at least 1, got -1"),
        ({"dilation": 0}, "dilation: expected at least 1"),
        ({"in_dilations": 0}, "in_dilations: expected at least 1"),
        ({"padding": -1}, "padding: expected at least 0"),
        ({"out_pads": (1, 1, 1)}, "out_pads: expected 2 or 4 values"),
        ({"kernel_size": (2, 2, 2)}, "kernel_size: expected one value for each of 2 axes"),
        ({"kernel_size": 6}, "axis 2 to fit a kernel of 6 .* would be empty"),
        ({"auto_pad": "same"}, "auto_pad: expected one of"),
        ({"auto_pad": "valid", "padding": 1}, "padding=.* would be ignored"),
        ({"storage_order": "column"}, "storage_order='column' would be ignored"),
        ({"padding": 10**9}, "would need .* bytes"),
        ({"t": np.ones((5, 5))}, "at least one spatial axis"),
    ],
)
def test_invalid_argument_error_names_the_argument(change, message):
    with pytest.raises(migx.Error, match=message):
        migx.max_pool(**{"t": make_random_array((1, 1, 5, 5)), "kernel_size": 2} | change)


def test_nan_keeps_its_bits_on_every_device(isa):
    x = channels_last(np.zeros((1, 4, 8, 64), "f4"))
    x[0, 0, 0, 63] = np.nan
    op = migx.op("pooling", mode="max", lengths=(1, 2), stride=(1, 3), ceil_mode=True)
    assert_same_bits(op.run([x]), run_reference(op, x))
    assert_same_on_every_device(op, x)


@pytest.mark.parametrize("kernel", [3, 30, 100])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_sum_of_distinct_nans_is_device_independent(kernel, dtype, isa):
    x = channels_last(np.where(make_random_array((1, 150, 6, 200)) > 0, np.nan, -np.nan).astype(dtype))
    assert_same_on_every_device(migx.op("pooling", lengths=(3, kernel), stride=(2, kernel - 1)), x)


@pytest.mark.parametrize("dtype", ["f4", "f8", "f2", BFLOAT16, "u1"])
@pytest.mark.parametrize("length", [127, 128, 131, 1000])
def test_index_of_a_long_row_is_its_first_maximum(length, dtype, isa):
    x = np.zeros((1, 5, length), dtype)
    x[0, 1, -1] = x[0, 2, [70, 71, 100]] = x[0, 3, 3] = 9
    x[0, 3, [90, 99]] = 10 if dtype == "u1" else np.nan
    x[0, 4, 0] = -0.0
    values, indices = migx.adaptive_max_pool(x, 1, return_indices=True)
    assert (indices.ravel() % length).tolist() == [0, length - 1, 70, 90, 0]
    assert values.tobytes() == x.ravel()[indices].tobytes()


@pytest.mark.parametrize("dtype", ["f2", BFLOAT16, "f8"])
@pytest.mark.parametrize("corner", [0, np.nan])
def test_indices_of_many_channels_last(corner, dtype, isa):
    x = channels_last(make_random_array((2, 41, 13, 17), dtype))
    x[1, 40, 0, 0] = corner
    op = migx.op("pooling", mode="max", lengths=(3, 3), stride=(2, 2), with_indices=True)
    assert op.plan([x]).kernel == "fused_argmax_channels_last"
    assert_pooling_matches_ref(op, x)


@pytest.mark.parametrize("mode", ["max", "average"])
@pytest.mark.parametrize(("channel_count", "kernel"), [(4, 7), (8, 5), (2, 7)])
def test_wide_windows_on_long_rows_of_a_few_channels(channel_count, kernel, mode, isa):
    op = migx.op("pooling", mode=mode, lengths=(kernel,) * 2, padding=(2, 2))
    x = channels_last(make_random_array((1, channel_count, 12, 150)))
    assert_pooling_matches_ref(op, x)
    assert_same_on_every_device(op, x)


@pytest.mark.parametrize("channel_count", [17, 33, 48, 65, 80, 127, 130, 200])
@pytest.mark.parametrize("mode", ["average", "max"])
def test_global_pooling_of_any_number_of_channels_last(channel_count, mode, isa):
    op = migx.op("pooling", mode=mode, lengths=(19, 23))
    x = channels_last(make_random_array((1, channel_count, 19, 23)))
    if channel_count > 32:  # with 16 lanes, fewer channels select contiguous_reduce
        assert op.plan([x]).kernel == "stages(box_reduce)"
    assert_pooling_matches_ref(op, x)
    assert_same_on_every_device(op, x)


@given(single_element_poolings())
def test_single_element_windows_copy_that_element(isa, call):
    assert_pooling_matches_ref(*call)
    assert_same_on_every_device(*call)


def test_dilated_window_may_start_between_input_elements(isa):
    options = {"lengths": (2, 1), "stride": (9, 2), "padding": (1, 0, 0, 0), "dilations": (3, 1)}
    x = np.arange(18, dtype="f4").reshape(1, 1, 3, 6)
    assert migx.op("pooling", mode="max", in_dilations=(2, 1), **options).run([x]).ravel().tolist() == [6, 8, 10]
    assert migx.op("pooling", mode="max", **options).run([x]).ravel().tolist() == [12, 14, 16]
