"""`warp` and `remap` as users call them."""

import numpy as np
import pytest

import migx
from tests.helpers.arrays import make_random_array, make_views
from tests.helpers.assertions import assert_close, assert_same_bits
from tests.helpers.environment import import_optional
from tests.helpers.programs import assert_program_matches_ref, build_program

MATRIX = np.array([[0.9, 0.2, -1.5], [-0.3, 1.1, 2.25]])
BORDER_MODES = ["constant", "replicate", "reflect", "mirror", "wrap"]


@pytest.mark.parametrize(
    ("border_mode", "expected"),
    [("constant", [9, 9, 1, 2, 3, 9, 9]), ("replicate", [1, 1, 1, 2, 3, 3, 3]), ("reflect", [2, 1, 1, 2, 3, 3, 2]),
     ("mirror", [3, 2, 1, 2, 3, 2, 1]), ("wrap", [2, 3, 1, 2, 3, 1, 2])],
)  # fmt: skip
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic", "bspline"])
def test_borders_extend_the_input(border_mode, expected, mode):
    y = migx.warp(np.uint8([[1, 2, 3]]), [[1, 0, 0], [0, 1, -2]], (1, 7), mode, border_mode=border_mode, border_value=9)
    assert (y.tolist(), y.dtype) == ([expected], np.uint8)


@pytest.mark.parametrize(
    ("border_mode", "scipy_mode"),
    list(zip(BORDER_MODES, ["grid-constant", "nearest", "reflect", "mirror", "grid-wrap"], strict=True)),
)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-10)])
def test_splines_match_other_libraries(border_mode, scipy_mode, dtype, tolerance):
    x = make_random_array((30, 41), dtype)
    expected = import_optional("scipy.ndimage").affine_transform(x, MATRIX, mode=scipy_mode, cval=2)
    actual = migx.warp(x, MATRIX, mode="bspline", border_mode=border_mode, border_value=2)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, strict=True)


def test_spline_resizing_matches_other_libraries():
    x = make_random_array((30, 41), "float64")
    expected = import_optional("scipy.ndimage").zoom(x, (1.7, 22 / 41), mode="nearest", grid_mode=True)
    np.testing.assert_allclose(migx.interpolate(x, size=(51, 22), mode="bspline"), expected, rtol=0, atol=1e-8)


@pytest.mark.parametrize("mode", ["nearest", "linear", "bspline"])
def test_views_give_the_values_of_their_copies(mode):
    x = make_random_array((2, 3, 21, 34))
    expected, coordinates = (
        migx.warp(x, MATRIX, mode=mode),
        np.tensordot(MATRIX, [*np.indices((21, 34)), np.ones((21, 34))], 1),
    )
    for view in make_views(x).values():
        assert_close(migx.warp(view, MATRIX.tolist(), mode=mode), expected, 4)
    for view in make_views(coordinates).values():
        assert_same_bits(migx.remap(x, view, mode), migx.remap(x, coordinates, mode))


def test_positions_are_exact_on_long_sides():
    x = (np.arange(3 * 70_000) % 251).astype("f4").reshape(3, -1)
    y = migx.warp(x, [[1, 0, 0], [0, 1, 69_000.3]], (3, 900))
    np.testing.assert_allclose(y, 0.7 * x[:, 69_000:69_900] + 0.3 * x[:, 69_001:69_901], rtol=0, atol=1e-4)
    assert_same_bits(migx.warp(x.T, [[1, 0, -69_990], [0, 1, 0]], border_mode="wrap"), np.roll(x.T, 69_990, 0))


def test_offsets_exceed_32_bits():
    x = np.zeros((5, 1 << 30), np.uint8)  # its pages are never touched
    x[3:, -9:] = 200
    assert migx.warp(x, [[1, 0, 3.5], [0, 1, (1 << 30) - 9.5]], (1, 2)).tolist() == [[100, 200]]


@pytest.mark.parametrize("mode", ["linear", "bspline"])
def test_programs_hold_warps_with_named_sizes(mode, tmp_path):
    program = build_program(
        lambda x, matrices, maps: [migx.warp(x, matrices, mode=mode), migx.remap(x, maps, mode, border_mode="wrap")],
        x=("N", 3, "H", "W"), matrices=("N", 2, 3), maps=(2, 5, None),
    )  # fmt: skip
    migx.save(program, tmp_path / "warp.json")
    feeds = {
        "x": make_random_array((2, 3, 9, 11)),
        "matrices": np.float32([MATRIX, -MATRIX]),
        "maps": 5 * make_random_array((2, 5, 6)),
    }
    assert_program_matches_ref(migx.load(tmp_path / "warp.json"), feeds)


@pytest.mark.parametrize("mode", ["linear", "bspline"])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"matrix": np.eye(2)}, r"matrix: expected shape \(k, k \+ 1\)"),
        ({"matrix": np.eye(4), "axes": (0, 1)}, r"matrix\): expected shape \(2, 3\) or \(3, 3\)"),
        ({"matrix": [[1, 0, np.nan], [0, 1, 0]]}, "matrix: expected finite values, got nan"),
        ({"matrix": [MATRIX] * 8}, "no batch axis"),
        ({"t": np.zeros((8, 9, 3), "f4")}, r"pass axes=\(0, 1\) if its channels are last"),
        ({"t": np.zeros((0, 9), "f4"), "size": (8, 9)}, "more than 0 elements along axis 0"),
        ({"t": np.zeros((8, 9), "i8")}, "expected type float32"),
        ({"border_mode": "nearest"}, 'use border_mode="replicate"'),
        ({"border_value": (1, 2)}, "border_value: expected a number, or one for each of the 1 channels"),
        ({"size": (1 << 40, 1 << 40)}, "the result"),
    ],
)
def test_errors_name_the_cause_and_leave_out_unchanged(mode, options, message):
    out = np.full((8, 9), 7, "f4")
    with pytest.raises(migx.Error, match=message):
        migx.warp(**{"t": np.zeros((8, 9), "f4"), "matrix": MATRIX} | options, mode=mode, out=out)
    assert (out == 7).all()


@pytest.mark.parametrize("mode", ["nearest", "linear", "bspline"])
def test_out_may_be_a_slice_and_results_may_be_empty(mode):
    x, canvas = make_random_array((20, 30, 3), "u1"), np.zeros((40, 50, 4), "u1")
    migx.warp(x, MATRIX, mode=mode, axes=(0, 1), out=canvas[5:25, 5:35, :3])
    expected = np.pad(migx.warp(x, MATRIX, mode=mode, axes=(0, 1)), [(5, 15), (5, 15), (0, 1)])
    assert_same_bits(canvas, expected)
    assert migx.warp(x, MATRIX, (0, 4), mode, axes=(0, 1)).shape == (0, 4, 3)
    assert migx.warp(x[..., :0], MATRIX, mode=mode, axes=(0, 1)).shape == (20, 30, 0)
    assert migx.warp(x[:0], MATRIX, mode=mode, axes=(0, 1)).shape == (0, 30, 3)


def test_a_mask_takes_a_boolean_border_value():
    y = migx.warp(np.zeros((1, 2), bool), [[1, 0, 0], [0, 1, 1]], mode="nearest", border_value=True)
    assert y.tolist() == [[False, True]]


@pytest.mark.parametrize("mode", ["linear", "cubic", "bspline"])
def test_a_nan_border_reaches_only_outputs_with_a_tap_outside(mode):
    x = make_random_array((20, 30), "f8")
    y = migx.warp(x, [[1, 0, -3], [0, 1, 0]], mode=mode, border_value=np.nan)
    assert np.isnan(y[:3]).all()
    np.testing.assert_allclose(y[4:, 1:-1], x[1:-3, 1:-1], rtol=0, atol=1e-10)
