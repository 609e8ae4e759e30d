"""`migx.ndimage` beside SciPy, on seeded random arguments."""

import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import migx
from migx.ndimage.degrees import compute_cosine_and_sine
from migx.ndimage.sampling import BORDER_MODES
from tests.helpers.environment import import_optional

scipy_ndimage = import_optional("scipy.ndimage")
FUNCTION_NAMES = ["affine_transform", "map_coordinates", "rotate", "shift", "zoom", "spline_filter", "spline_filter1d"]
DTYPES = ["f4", "f4", "f8", "f8", "u1", "i2", "u2", "i4", "i8", "c8", "c16"]


def draw_numbers(rng, shape, mean, deviation):
    """Half of the draws are multiples of 1/4 or 1/10, which give ties and positions on the border."""
    values, denominator = rng.normal(mean, deviation, shape), rng.choice([0, 0, 4, 10])
    return np.round(values * denominator) / denominator if denominator else values


def draw_call(name, rng):
    rank = rng.integers(2 if name == "rotate" else 1, 4 if name in ("affine_transform", "map_coordinates") else 5)
    shape, dtype = rng.choice([1, 2, 3, 7, 12, 31, 64][: 9 - rank], rank), np.dtype(rng.choice(DTYPES))
    x = (rng.uniform(0, 200, shape) + (rng.uniform(0, 200, shape) * 1j if dtype.kind == "c" else 0)).astype(
        dtype, rng.choice(["C", "F"])
    )
    options = {"order": rng.choice([0, 1, 1, 3, 3, 2, 4, 5]), "mode": rng.choice(list(BORDER_MODES))}
    if dtype.kind != "c" and rng.random() < 0.2:
        options["output"] = np.dtype(rng.choice(["f4", "f8", "i2"]))
    if name.startswith("spline_filter"):  # SciPy rounds an integer output after each axis
        options |= {"order": max(options["order"], 2), "output": np.result_type(dtype, "f4")}
        return (x,), options | ({"axis": rng.integers(rank)} if name.endswith("1d") else {})
    options |= {"cval": rng.choice([0, 0, 7, 2.5]), "prefilter": rng.random() < 0.85}
    if name == "map_coordinates":
        return (
            x,
            draw_numbers(rng, (rank, *rng.integers(1, 12, rng.integers(1, 4))), 4, 9).astype(rng.choice(["f4", "f8"])),
        ), options
    if name == "rotate":
        axes, angle = rng.permutation(rank)[:2], rng.choice([rng.uniform(-400, 400), 15 * rng.integers(-24, 25)])
        return (x, angle, axes, rng.random() < 0.5), options
    if name == "shift":
        return (x, draw_numbers(rng, rank, 0, 5) * (rng.random(rank) < 0.8)), options
    if name == "zoom":
        factors = np.where(rng.random(rank) < 0.8, np.abs(draw_numbers(rng, rank, 1.2, 0.6)), 1)
        return (x, factors), options | {"grid_mode": rng.random() < 0.5 and dtype.kind != "c"}  # which SciPy ignores
    output_shape = rng.integers(1, 20, rank if rng.random() < 0.8 else rng.integers(1, min(rank, 3) + 1))
    matrix = draw_numbers(rng, (rank, len(output_shape)), np.eye(rank, len(output_shape)), 0.4)
    if len(output_shape) == rank and rng.random() < 0.2:
        matrix = np.where(matrix[0] == 0, 1, matrix[0])
    return (x, matrix, draw_numbers(rng, rank, 0, 3), tuple(output_shape)), options


@pytest.mark.parametrize("name", FUNCTION_NAMES)
@given(seed=st.integers(0, 2**32))
def test_functions_match_scipy(name, seed):
    args, options = draw_call(name, np.random.default_rng(seed))
    with warnings.catch_warnings(action="ignore"):
        actual = getattr(migx.ndimage, name)(*args, **options)
        if name == "zoom" and options["mode"] in ("constant", "wrap") and not options["grid_mode"]:
            options["mode"] = "mirror"  # SciPy's rounding can move the last position outside
        expected = getattr(scipy_ndimage, name)(*args, **options)
    assert actual.flags.c_contiguous
    assert not np.shares_memory(actual, args[0])
    if expected.dtype.kind in "iu":  # a sum within rounding of a tie may round either way
        with warnings.catch_warnings(action="ignore"):
            exact = getattr(scipy_ndimage, name)(*args, **options | {"output": float})
        is_near_tie = np.abs(exact % 1 - 0.5) < 1e-3
        actual = np.where(is_near_tie & (np.abs(actual - exact) < 0.501), expected, actual)
    is_double = expected.dtype.kind in "iu" or np.finfo(expected.dtype).bits == 64
    tolerance = (1e-10 if is_double else 1e-5) * max(200, np.abs(expected).max(initial=0))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, strict=True)


@pytest.mark.parametrize("dtype", ["u1", "i1", "i2", "i4"])
def test_integer_ties_round_away_from_zero(dtype):
    x = np.arange(-40 * (dtype != "u1"), 80).astype(dtype).reshape(4, -1)
    for name, args in ("shift", ([0, 0.5],)), ("affine_transform", (np.eye(2), [0, 0.5])):
        np.testing.assert_array_equal(
            *(getattr(module, name)(x, *args, order=1) for module in (migx.ndimage, scipy_ndimage))
        )


def test_degrees_have_scipys_bits():
    special, angles = import_optional("scipy.special"), np.arange(-720, 720, 0.25)
    assert list(map(compute_cosine_and_sine, angles)) == list(
        zip(special.cosdg(angles), special.sindg(angles), strict=True)
    )


def test_zoom_keeps_its_last_element_inside():
    assert all(migx.ndimage.zoom(np.ones(a), b / a, order=1).min() > 0.99 for a in range(2, 42) for b in range(2, 42))


@pytest.mark.parametrize("mode", ["mirror", "grid-wrap", "constant"])
def test_long_signals_match_scipy(mode):
    x = np.random.default_rng(0).random(300_000)
    for name, argument in ("shift", 1000.25), ("zoom", 0.7):
        actual, expected = (getattr(module, name)(x, argument, mode=mode) for module in (migx.ndimage, scipy_ndimage))
        np.testing.assert_allclose(actual[:-1], expected[:-1], rtol=0, atol=1e-10)


def test_unchanged_axes_and_masks_match_scipy():
    x, matrix = np.random.default_rng(0).random((3, 9, 11, 2, 2)), np.eye(5)
    matrix[1:3, 1:3] = [[0.9, 0.3], [-0.2, 1]]
    np.testing.assert_allclose(
        migx.ndimage.affine_transform(x, matrix), scipy_ndimage.affine_transform(x, matrix), atol=1e-10
    )
    for name in "zoom", "rotate":
        np.testing.assert_array_equal(
            *(getattr(module, name)(x > 0.5, 2, order=0) for module in (migx.ndimage, scipy_ndimage)), strict=True
        )


def test_output_may_be_the_input():
    x = np.random.default_rng(0).random((9, 11))
    expected = scipy_ndimage.rotate(x, 20, reshape=False)
    assert migx.ndimage.rotate(x, 20, reshape=False, output=x) is x
    np.testing.assert_allclose(x, expected, atol=1e-10)


@pytest.mark.parametrize(
    ("name", "args", "options", "message"),
    [
        ("zoom", (2,), {"order": 6}, "order"),
        ("zoom", ([2, 2, 2],), {}, "zoom: expected 1 or 2"),
        ("shift", (1,), {"mode": "edge"}, "mode"),
        ("shift", (1,), {"output": np.zeros(3)}, "output"),
        ("rotate", (1, (0, 2)), {}, "axes"),
        ("map_coordinates", (np.zeros((3, 4)),), {}, "coordinates"),
        ("affine_transform", (np.eye(4),), {}, "matrix"),
        ("affine_transform", (np.ones((3, 3)),), {}, "last row"),
        ("spline_filter", (1,), {}, "order"),
    ],
)
def test_errors_have_scipys_types_and_name_the_argument(name, args, options, message):
    with pytest.raises((RuntimeError, ValueError)) as expected:
        getattr(scipy_ndimage, name)(np.zeros((4, 5)), *args, **options)
    with pytest.raises(expected.type, match=message):
        getattr(migx.ndimage, name)(np.zeros((4, 5)), *args, **options)


@pytest.mark.parametrize(
    ("name", "args", "options"),
    [
        ("rotate", (np.zeros((0, 4), "u1"), 30), {"cval": 2.5}),
        ("map_coordinates", (np.zeros((0, 4), "c8"), np.ones((2, 3))), {"cval": 1 + 2j}),
        ("affine_transform", (np.zeros((0, 4)), [1, 2], 0, (2, 3)), {"cval": 7, "order": 1}),
        ("zoom", (np.float32([1.6, 2.5]), 1), {"output": "u1"}),
        ("shift", (np.float32([0.49999997, 0.5, -0.49999997, -0.5, 2.5, 0]), 1), {"output": "i2", "order": 0}),
    ],
)
def test_empty_inputs_and_integer_outputs_match_scipy(name, args, options):
    actual, expected = (getattr(module, name)(*args, **options) for module in (migx.ndimage, scipy_ndimage))
    np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("mode", ["constant", "grid-constant"])
def test_a_nan_cval_does_not_reach_the_interior(mode):
    x = np.random.default_rng(0).random((20, 30))
    for name, args in ("shift", ([3, 0],)), ("affine_transform", (np.eye(2), [-3, 0])):
        y = getattr(migx.ndimage, name)(x, *args, mode=mode, cval=np.nan)
        assert np.isnan(y[:3]).all()
        np.testing.assert_allclose(y[4:], x[1:-3], rtol=0, atol=1e-10)


def test_a_matrix_must_be_finite():
    with pytest.raises(RuntimeError, match="affine_transform: matrix: expected finite values"):
        migx.ndimage.affine_transform(np.zeros((4, 5)), np.full((2, 2), np.nan))
