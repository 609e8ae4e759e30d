"""Non-maximum suppression."""

import numpy as np
import torch
from torch import Tensor

from migx.gpu.kernels.nms import WORD_BITS, gather_candidates, mark_overlaps, suppress_later_boxes, sweep_slab
from migx.gpu.runtime import GpuPlan, download, get_numpy_dtype, get_torch_dtype, register_planner
from migx.ops import Nms
from migx.ops.nms import validate_boxes
from migx.shape import Shape

SLAB_SIZE = 4096  # boxes; the bit mask of their overlaps takes 2 MiB
_GATHER_BLOCK_SIZE, _SUPPRESS_BLOCK_SIZE = 256, 32
_COMPARISON_OPTIONS = {"enable_fp_fusion": False, "num_warps": 8}  # with 4 warps, a tile exhausts the registers


def _encode_threshold(threshold: float) -> int:
    return np.float64(threshold).view(np.int64).item()


@register_planner("nms")
def plan_nms(op: Nms, shape: Shape, boxes: Tensor, scores: Tensor, *_: Tensor) -> GpuPlan:
    """The plan uploads nothing, as a box count rarely repeats. It synchronizes once, to read the result's length."""
    box_count = len(boxes)
    if not box_count:
        return GpuPlan(lambda boxes, *_: boxes.new_empty(0, dtype=torch.int64))
    # The CPU's conversion of empty inputs gives the types to compute in.
    empty_inputs = validate_boxes(op.name, *(np.empty(0, get_numpy_dtype(t.dtype)) for t in (boxes, scores)))
    box_dtype, score_dtype = (get_torch_dtype(array.dtype) for array in empty_inputs)
    max_output = box_count if op.max_output is None else min(op.max_output, box_count)
    iou_bits, score_bits = _encode_threshold(op.iou_threshold), _encode_threshold(op.score_threshold or 0)

    def run(boxes: Tensor, scores: Tensor, classes: Tensor | None = None) -> Tensor:
        # Adding 0 turns -0 into 0, so that they tie in a radix sort.
        sorted_scores, order = torch.sort(scores.to(score_dtype) + 0.0, stable=True, descending=True)
        classes = None if classes is None else classes.to(torch.int64)[order]
        corners = order.new_empty((4, box_count), dtype=box_dtype)
        is_candidate = order.new_empty(box_count, dtype=torch.int8)
        overlaps = order.new_empty((SLAB_SIZE // WORD_BITS.value, SLAB_SIZE))
        kept_positions, kept_indices = order.new_empty(box_count), order.new_empty(box_count)
        slab_count = -(-box_count // SLAB_SIZE)
        status = order.new_zeros(slab_count + 2)  # the flag for invalid values, then the kept counts
        kept_counts = status[1:]
        gather_candidates[(-(-box_count // _GATHER_BLOCK_SIZE),)](
            boxes.to(box_dtype).contiguous(), sorted_scores, order, corners, is_candidate, status, box_count,
            score_bits, op.score_threshold is not None, _GATHER_BLOCK_SIZE,
        )  # fmt: skip
        for slab_index in range(slab_count):
            remaining_count, scalars = box_count - slab_index * SLAB_SIZE, (box_count, slab_index, max_output)
            tile_count = -(-min(remaining_count, SLAB_SIZE) // WORD_BITS.value)
            mark_overlaps[tile_count, tile_count](
                corners, classes, overlaps, kept_counts, *scalars, iou_bits, SLAB_SIZE, **_COMPARISON_OPTIONS
            )
            sweep_slab[(1,)](
                overlaps, is_candidate, order, kept_positions, kept_indices, kept_counts, *scalars, SLAB_SIZE
            )
            if remaining_count > SLAB_SIZE:
                suppress_later_boxes[(-(-(remaining_count - SLAB_SIZE) // _SUPPRESS_BLOCK_SIZE),)](
                    corners, classes, is_candidate, kept_positions, kept_counts, *scalars, iou_bits, SLAB_SIZE,
                    _SUPPRESS_BLOCK_SIZE, **_COMPARISON_OPTIONS,
                )  # fmt: skip
        is_invalid, *_, kept_count = status.tolist()
        if is_invalid:
            validate_boxes(op.name, download(boxes), download(scores))  # raises the error that names the row
        return kept_indices[: min(kept_count, max_output)]

    return GpuPlan(run)
