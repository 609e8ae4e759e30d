"""Applying the arrays of `AxisTable.to_arrays()` in NumPy reproduces the operator that built the table."""

import numpy as np
import pytest
from hypothesis import assume, given

import migx
from tests.helpers.arrays import make_random_array
from tests.helpers.assertions import assert_close, run_reference
from tests.helpers.strategies.pooling import poolings
from tests.helpers.strategies.resize import resizes

# The values in `fills`.
NO_FILL, EMPTY_FILL, ZERO_FILL = 0, 1, 2
FLOAT64 = np.dtype("float64")
CROP_MODE = {"coordinate_transformation_mode": "tf_crop_and_resize", "roi": (-0.25, 1.5), "extrapolation_value": -7.5}
RESIZES = [
    {"mode": "nearest", "sizes": (50,)},
    {"mode": "nearest", "sizes": (7,)},
    {"mode": "linear", "sizes": (50,)},
    {"mode": "linear", "sizes": (9,), "coordinate_transformation_mode": "align_corners"},
    {"mode": "cubic", "scales": (1.7,), "exclude_outside": True},
    {"mode": "cubic", "sizes": (5,), "antialias": True},
    {"mode": "linear", "sizes": (30,), **CROP_MODE},
]
SLIDING_WINDOWS = [
    {"lengths": (3,)},
    {"lengths": (2,), "stride": (5,)},
    {"lengths": (4,), "stride": (3,), "padding": (2, 1), "ceil_mode": True},
    {"lengths": (3,), "stride": (2,), "dilations": (3,), "padding": (2, 2)},
    {"lengths": (2,), "in_dilations": (3,)},
    {"lengths": (5,), "stride": (3,), "dilations": (4,), "in_dilations": (6,)},
    {"lengths": (2,), "padding": (4, 0), "out_pads": (2, 1)},
]
REDUCTIONS = [{"mode": "average"}, {"mode": "average", "count_include_pad": True}, {"mode": "max"}]
SIGNALS = make_random_array((2, 3, 23), "float64")


def apply_table(table, x, axis, empty_value=0.0, is_max=False):
    first_indices, tap_counts, weights, fills = table.to_arrays()
    assert first_indices.shape == tap_counts.shape == fills.shape == weights.shape[:1]
    taps = np.arange(weights.shape[1])
    is_tap = taps < tap_counts[:, None]
    indices = first_indices[:, None] + taps * table.tap_step
    assert tap_counts.max(initial=0) <= len(taps)
    assert not weights[~is_tap].any()
    assert np.isin(indices[is_tap], range(x.shape[axis])).all()
    assert not tap_counts[fills != NO_FILL].any()

    values = np.moveaxis(x, axis, -1)[..., np.where(is_tap, indices, 0)]
    if is_max:
        y = np.max(values, axis=-1, where=weights != 0, initial=-np.inf)
    else:
        y = np.sum(values * weights, axis=-1, where=weights != 0)
    y[..., fills == EMPTY_FILL] = empty_value
    y[..., fills == ZERO_FILL] = 0
    return np.moveaxis(y, -1, axis)


def assert_table_reproduces(op, empty_value=0.0):
    *_, table = op.build_axis_tables(SIGNALS.shape)
    actual = apply_table(table, SIGNALS, -1, empty_value, is_max=op.mode == "max")
    assert_close(actual, op.run([SIGNALS]))
    assert_close(actual, run_reference(op, SIGNALS))


def assert_transposed_tables_reproduce_gradient(op, x):
    gradient = migx.op(f"{op.name}_grad", **op.reflect())
    actual = dy = make_random_array(op.compute_shape([migx.Shape.of(x)]).lens, "float64", seed=1)
    for axis, table in enumerate(op.build_axis_tables(x.shape)):
        if table is not None:
            actual = apply_table(table.transpose(), actual, axis)
    scale = np.abs(actual).max(initial=10)
    assert_close(actual, gradient.run([dy, x]), scale)
    assert_close(actual, run_reference(gradient, dy, x), scale)


@pytest.mark.parametrize("attributes", RESIZES, ids=str)
def test_resize_table(attributes):
    op = migx.op("resize", axes=(2,), **attributes)
    assert_table_reproduces(op, op.extrapolation_value)


@pytest.mark.parametrize("mode", REDUCTIONS, ids=str)
@pytest.mark.parametrize("window", SLIDING_WINDOWS, ids=str)
def test_sliding_table(window, mode):
    assert_table_reproduces(migx.op("pooling", **window, **mode), -np.inf if mode["mode"] == "max" else np.nan)


@pytest.mark.parametrize("mode", ["average", "max"])
@pytest.mark.parametrize("output_size", [1, 7, 22, 40])
def test_adaptive_table(output_size, mode):
    assert_table_reproduces(migx.op("adaptive_pooling", mode=mode, output_size=(output_size,)))


@pytest.mark.parametrize("attributes", RESIZES, ids=str)
def test_transposed_resize_table(attributes):
    assert_transposed_tables_reproduce_gradient(migx.op("resize", axes=(2,), **attributes), SIGNALS)


@pytest.mark.parametrize("count_include_pad", [False, True])
@pytest.mark.parametrize("window", SLIDING_WINDOWS, ids=str)
def test_transposed_sliding_table(window, count_include_pad):
    op = migx.op("pooling", count_include_pad=count_include_pad, **window)
    assert_transposed_tables_reproduce_gradient(op, SIGNALS)


@pytest.mark.parametrize("output_size", [1, 7, 22, 40])
def test_transposed_adaptive_table(output_size):
    assert_transposed_tables_reproduce_gradient(migx.op("adaptive_pooling", output_size=(output_size,)), SIGNALS)


@given(resizes([FLOAT64]) | poolings(["average"], [FLOAT64]))
def test_transposed_tables_of_random_calls(call):
    op, x = call
    assume(op.compute_shape([migx.Shape.of(x)]).nbytes > 0)
    assert_transposed_tables_reproduce_gradient(op, x.astype(FLOAT64))


def test_arrays_of_a_dilated_window():
    op = migx.op("pooling", lengths=(2,), stride=(2,), dilations=(3,), padding=(4, 0), out_pads=(0, 1))
    *_, table = op.build_axis_tables((1, 1, 6))
    first_indices, tap_counts, weights, fills = table.to_arrays()
    assert table.tap_step == 3
    assert tap_counts.tolist() == [0, 1, 2, 2, 0]
    assert first_indices[1:4].tolist() == [1, 0, 2]
    assert weights.tolist() == [[0, 0], [1, 0], [0.5, 0.5], [0.5, 0.5], [0, 0]]
    assert fills.tolist() == [EMPTY_FILL, NO_FILL, NO_FILL, NO_FILL, ZERO_FILL]
