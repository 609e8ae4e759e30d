"""The comparison of a warp with `ref`."""

import numpy as np

from tests.helpers.assertions import assert_close, assert_rounded, assert_same_bits, run_reference


def assert_warp_matches_ref(op, t, *positions):
    actual = op.run([t, *positions])
    if op.mode == "nearest":
        assert_same_bits(actual, run_reference(op, t, *positions))
    elif t.dtype.kind in "iu":
        assert_rounded(actual, run_reference(op, t.astype(float), *positions), t.dtype)
    else:  # a position near 1000 is known to 1e-13; Lanczos weights are polynomials
        scale = 1e8 if op.mode == "lanczos4" and t.dtype == np.float64 else 10
        assert_close(actual, run_reference(op, t, *positions), scale)
