"""`interpolate_argmax`."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import migx
from migx import ops
from tests.helpers.arrays import FLOAT_DTYPES, SMALL_INTEGER_DTYPES, channels_last, make_random_array, make_views
from tests.helpers.assertions import assert_plan_valid, assert_same_bits, assert_same_on_every_device, run_reference
from tests.helpers.environment import import_optional
from tests.helpers.programs import assert_program_matches_ref, build_program
from tests.helpers.strategies.resize import resizes

SCORE_DTYPES = FLOAT_DTYPES + SMALL_INTEGER_DTYPES
X = make_random_array((2, 5, 9, 11))


def compute_unfused(x, axis=1, mode="linear", **options):
    with np.errstate(invalid="ignore"):
        return migx.interpolate(x, mode=mode, **options).astype("f8").argmax(axis)


@pytest.mark.parametrize("dtype", SCORE_DTYPES, ids=str)
@pytest.mark.parametrize("apply_layout", [np.asarray, channels_last])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("class_count", [1, 3, 21, 150])
def test_equals_the_argmax_of_interpolate(class_count, mode, apply_layout, dtype, isa):
    """The scores take few values, so rounding to `dtype` creates many ties."""
    x = np.random.default_rng(0).integers(100, 104, (2, class_count, 7, 19)) * (1 if dtype.kind == "u" else -1)
    x = apply_layout(x.astype(dtype))
    if dtype in FLOAT_DTYPES:
        x[0, class_count // 2 :, 3, 4], x[1, -1, 2, 9] = np.nan, np.inf
    assert_same_bits(migx.interpolate_argmax(x, (28, 76), mode=mode), compute_unfused(x, size=(28, 76), mode=mode))


@given(resizes(SCORE_DTYPES), st.integers(-4, 3), st.booleans())
def test_random_calls_select_a_maximum_of_ref(call, axis, keepdims):
    resize, x = call
    resized = run_reference(resize, x).astype("f8")
    assume(-x.ndim <= axis < x.ndim and resized.shape[axis])
    op = ops.ResizeArgMax(**resize.reflect(), axis=axis, keepdims=keepdims)
    actual, expected = op.run([x]), run_reference(op, x)
    assert (actual.shape, actual.dtype) == (expected.shape, np.int64)
    selected, maxima = (
        np.take_along_axis(resized, indices if keepdims else np.expand_dims(indices, axis), axis)
        for indices in (actual, expected)
    )
    np.testing.assert_array_equal(maxima, resized.max(axis, keepdims=True))
    np.testing.assert_allclose(
        selected, maxima, 2**-7 * (x.itemsize == 2 and x.dtype.kind not in "iu"), 1e-4 + (x.dtype.kind in "iu")
    )
    assert_same_on_every_device(op, x)


@pytest.mark.parametrize("dtype", ["f4", "f2", "i1"])
@pytest.mark.parametrize("axis", range(4))
def test_any_axis_has_a_valid_plan(axis, dtype):
    x = make_random_array((3, 20, 30, 40), dtype)
    op = ops.ResizeArgMax(sizes=(60, 80), axes=(2, 3), mode="linear", axis=axis, keepdims=False)
    assert_same_bits(op.run([x]), compute_unfused(x, axis, size=(60, 80)))
    assert_plan_valid(op, [x], migx.Device(tiles=3, tile_bytes=64 << 10))


def test_matches_pytorch():
    torch = import_optional("torch")
    x = torch.from_numpy(make_random_array((2, 21, 17, 17), "f8"))
    expected = torch.nn.functional.interpolate(x, (129, 100), mode="bilinear").argmax(1)
    assert_same_bits(migx.interpolate_argmax(x, (129, 100)), expected.numpy())


def test_views_and_out():
    expected = compute_unfused(X, scale_factor=2)
    for view in make_views(X).values():
        assert_same_bits(migx.interpolate_argmax(view, scale_factor=2), expected)
    for out in (np.zeros_like(expected), np.zeros((2, 20, 30), int)[:, 1:19, 2:24], np.zeros_like(expected, order="F")):
        assert migx.interpolate_argmax(X, scale_factor=2, out=out) is out
        assert_same_bits(out, expected)


def test_empty_batch_gives_an_empty_result():
    assert migx.interpolate_argmax(X[:0], (4, 6)).shape == (0, 4, 6)


def test_resized_tensor_is_not_stored(monkeypatch):
    monkeypatch.setattr("migx.machine.get_memory_bytes", lambda: 16 << 20)
    x = make_random_array((1, 150, 8, 8), "f2")
    with pytest.raises(migx.LimitError):
        migx.interpolate(x, size=(512, 512))
    assert migx.interpolate_argmax(x, (512, 512)).shape == (1, 512, 512)


def test_repeated_call_creates_no_operator(monkeypatch):
    expected = migx.interpolate_argmax(X, (12, 13))
    monkeypatch.setattr("migx.functional.segmentation.build_resize_call", None)
    assert_same_bits(migx.interpolate_argmax(X, (12, 13)), expected)


def test_program_with_named_sizes_saves_and_runs(tmp_path):
    program = build_program(lambda x: migx.interpolate_argmax(x, scale_factor=2), x=("N", 5, "H", "W"))
    assert program.get_main_module().returns[0].tensor_shape == migx.Shape("int64", ("N", None, None))
    migx.save(program, tmp_path / "program.json")
    program = migx.load(tmp_path / "program.json")
    for x in (X, X[:1, :, :4]):
        assert_program_matches_ref(program, {"x": x})


@pytest.mark.parametrize(
    ("x", "options", "error", "message"),
    [
        (X, {"axis": 4}, migx.ArgumentError, r"axis: expected values in \[-4, 4\)"),
        (X, {"axis": None}, migx.DTypeError, "axis: expected an integer"),
        (X, {"axis": -1}, migx.ArgumentError, "include the class axis, axis=-1; pass axes"),
        (X, {"scale_factor": 2}, migx.ArgumentError, "interpolate_argmax: expected scale_factor or size, got both"),
        (X[:, :0], {}, migx.ShapeError, "axis 1 .* is empty"),
        (X.astype("i4"), {}, migx.DTypeError, "expected type float32 .* got int32"),
    ],
)
def test_invalid_arguments_raise(x, options, error, message):
    with pytest.raises(error, match=message):
        migx.interpolate_argmax(x, (4, 4), **options)
