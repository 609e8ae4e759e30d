"""The bilinear kernel's own paths: long rows, out-of-range positions, large strides and strided outputs."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import migx
from migx.ops.warp.filters import BORDER_MODES
from tests.helpers.arrays import make_random_array
from tests.helpers.assertions import assert_same_bits, assert_same_on_every_device
from tests.helpers.strategies.warp import make_matrix
from tests.helpers.warps import assert_warp_matches_ref

seeds = st.integers(0, 2**32)
dtypes = st.sampled_from(["uint8", "float32"])
border_modes = st.sampled_from(BORDER_MODES[:5])


@given(seeds, dtypes, border_modes, st.integers(1, 4))
def test_long_rows_match_ref(isa, seed, dtype, border_mode, channel_count):
    rng = np.random.default_rng(seed)
    image = make_random_array((rng.choice([2, 9, 60]), rng.choice([3, 400, 1300]), channel_count), dtype, seed)
    matrix = np.eye(2, 3) + rng.normal(0, rng.choice([0, 0.002, 0.3]), (2, 3))
    matrix[:, 2] = rng.uniform(-3, 6), rng.uniform(-100, 100)
    border_value = rng.integers(0, 9, channel_count).tolist()
    op = migx.op(
        "warp", axes=(0, 1), size=(5, rng.integers(250, 1100)), border_mode=border_mode, border_value=border_value
    )
    assert_warp_matches_ref(op, image, matrix)
    assert_same_on_every_device(op, image, matrix)


@given(seeds, dtypes, border_modes, st.sampled_from(["float32", "float64"]))
def test_out_of_range_positions_match_ref(isa, seed, dtype, border_mode, coordinate_dtype):
    rng, image = np.random.default_rng(seed), make_random_array((7, 11, 3), dtype, seed)
    shifts = rng.choice([0, 0, 2**19, -(2**19), 2**20, -(2**21), 2**31], (2, 5, 21))
    op = migx.op("remap", axes=(0, 1), border_mode=border_mode)
    assert_warp_matches_ref(op, image, (shifts + rng.uniform(-9, 9, shifts.shape)).astype(coordinate_dtype))
    matrix = make_matrix(rng, 2, is_dyadic=True) + np.outer(shifts[:, 0, 0], [0, 0, 1])
    assert_warp_matches_ref(migx.op("warp", axes=(0, 1), border_mode=border_mode), image, matrix)


@pytest.mark.parametrize("step", [1, -1])
def test_rows_that_span_4_gibibytes_give_the_values_of_their_copy(isa, step):
    image = np.zeros((80, 1 << 26), np.uint8)[::step, :300]  # the other pages are never touched
    image[...] = make_random_array(image.shape, "uint8")
    for matrix in ([[0.9, 0.01, 0.3], [0, 0.9, 2.1]], [[0, 0.25, 0.3], [3, 0, 2.1]]):
        assert_same_bits(migx.warp(image, matrix), migx.warp(image.copy(), matrix))


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
@pytest.mark.parametrize("channel_count", [1, 2, 3, 4])
@pytest.mark.parametrize("columns", [slice(5, 705), slice(0, 1400, 2)])
def test_stores_stay_within_out(isa, dtype, channel_count, columns):
    image, matrix = make_random_array((9, 800, channel_count), dtype), [[1, 0.001, 0.3], [0, 1, 2.1]]
    expected = np.full((6, 1400, channel_count), 7, dtype)
    actual = expected.copy()
    expected[:, columns] = migx.warp(image, matrix, (6, 700), axes=(0, 1))
    migx.warp(image, matrix, (6, 700), axes=(0, 1), out=actual[:, columns])
    assert_same_bits(actual, expected)
