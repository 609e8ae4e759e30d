"""The tap tables of `geometry`, on a GPU."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from migx.geometry.axis_table import AxisTable
from migx.gpu.runtime import upload

EMPTY_FILL, ZERO_FILL = 1, 2  # the codes of `AxisTable.to_arrays`


class GpuTable(NamedTuple):
    """Tap k of output i reads input `first_indices[i] + k * tap_step`, unless `weights[k, i]` is 0."""

    first_indices: Tensor  # int32
    weights: Tensor
    tap_step: int
    filled_outputs: dict[int, Tensor]  # by fill code, the indices of the outputs that have it

    @property
    def tap_count(self) -> int:
        return self.weights.shape[0]

    @property
    def output_size(self) -> int:
        return self.weights.shape[1]

    @property
    def nbytes(self) -> int:
        return self.first_indices.nbytes + self.weights.nbytes


def upload_table(table: AxisTable, dtype: torch.dtype, device: torch.device) -> GpuTable:
    """Return `table` with weights of `dtype`."""
    first_indices, _, weights, fills = table.to_arrays()
    filled_outputs = {code: upload(np.flatnonzero(fills == code), device) for code in set(fills[fills > 0].tolist())}
    weights = np.where(fills[:, None], 0, weights).T.astype("f8" if dtype is torch.float64 else "f4")
    return GpuTable(
        upload(first_indices.astype(np.int32), device), upload(weights, device), table.tap_step, filled_outputs
    )
