import numpy as np
import pytest

import migx
from migx.constants import RoiMode
from migx.geometry.roi_table import build_roi_tables


def make_matrix(taps, input_size):
    tap_counts, indices, weights = taps
    matrix = np.zeros((len(tap_counts), input_size))
    for output_index, tap_count in enumerate(tap_counts):
        np.add.at(matrix[output_index], indices[output_index, :tap_count], weights[output_index, :tap_count])
    return matrix


@pytest.mark.parametrize("sampling_ratio", [0, 2])
@pytest.mark.parametrize("corners", [[4.5, 6, 31, 20.25], [-9, -5, 12, 60], [90, 90, 99, 99]])
def test_exported_tables_reproduce_roi_align(corners, sampling_ratio):
    x = np.random.default_rng(0).standard_normal((1, 1, 14, 20))
    rows, columns = build_roi_tables(corners, (14, 20), (3, 5), 0.5, RoiMode.AVERAGE, True, sampling_ratio, False)
    expected = migx.roi_align(x, np.array([corners], float), [0], (3, 5), 0.5, sampling_ratio, aligned=True)
    np.testing.assert_allclose(make_matrix(rows, 14) @ x[0, 0] @ make_matrix(columns, 20).T, expected[0, 0], atol=1e-12)
