"""Greedy NMS on boxes sorted by descending score, one slab of consecutive boxes at a time.

`corners` is (4, box_count): left, top, right and bottom. `kept_counts[i]` is the number of boxes kept before slab i.
No program reads what another thread of the same launch writes, so the order of the launches is the only barrier.
A threshold is passed as the bits of a float64, because Triton passes a Python float as float32.
"""

import triton
import triton.language as tl

WORD_BITS = tl.constexpr(64)  # a tile is the boxes of one word of a bit mask
_SCALAR_NAMES = ["box_count", "slab_index", "max_output", "threshold_bits"]


@triton.jit
def decode_threshold(bits, dtype: tl.constexpr):
    return bits.to(tl.int64).to(tl.float64, bitcast=True).to(dtype)


@triton.jit
def pack_bits(flags, bit_indices):
    """Reduce the first axis of `flags` to a word."""
    return tl.sum(flags.to(tl.int64) << bit_indices.to(tl.int64), 0)


@triton.jit
def load_boxes(corners, box_count, positions, mask):
    """Masked boxes are empty, and overlap nothing."""
    pointers, stride = corners + positions, box_count.to(tl.int64)
    left, top = tl.load(pointers, mask, 0), tl.load(pointers + stride, mask, 0)
    return left, top, tl.load(pointers + 2 * stride, mask, 0), tl.load(pointers + 3 * stride, mask, 0)


@triton.jit
def compare_boxes(corners, classes, box_count, threshold_bits, rows, row_mask, columns, column_mask):
    """Return whether the boxes at `rows` and `columns` have the same class and an IoU above the threshold.

    The result is the CPU's only if each operation is rounded, so a launch must set `enable_fp_fusion=False`.
    """
    left, top, right, bottom = load_boxes(corners, box_count, rows, row_mask)
    other_left, other_top, other_right, other_bottom = load_boxes(corners, box_count, columns, column_mask)
    width = tl.minimum(right, other_right) - tl.maximum(left, other_left)
    height = tl.minimum(bottom, other_bottom) - tl.maximum(top, other_top)
    area_sum = (right - left) * (bottom - top) + (other_right - other_left) * (other_bottom - other_top)
    intersects = (width > 0) & (height > 0)
    if classes is not None:
        intersects &= tl.load(classes + rows, row_mask, 0) == tl.load(classes + columns, column_mask, 0)
    # Disjoint boxes divide 1 by 1, as an operand of 0 takes the slow path of an IEEE division.
    intersection, union = tl.where(intersects, width * height, 1), tl.where(intersects, area_sum - width * height, 1)
    iou = intersection / union if union.dtype.is_fp64() else tl.div_rn(intersection, union)
    return intersects & (iou > decode_threshold(threshold_bits, iou.dtype))


@triton.jit(do_not_specialize=["box_count", "threshold_bits"])
def gather_candidates(
    boxes, sorted_scores, order, corners, is_candidate, invalid_flag, box_count, threshold_bits,
    HAS_THRESHOLD: tl.constexpr, BLOCK_SIZE: tl.constexpr,
):  # fmt: skip
    """Fill `corners` and `is_candidate` in `order`. Set `invalid_flag` for a NaN score or a box that is not finite."""
    positions = tl.program_id(0).to(tl.int64) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    mask, stride = positions < box_count, box_count.to(tl.int64)
    scores, inputs = tl.load(sorted_scores + positions, mask, 0), boxes + 4 * tl.load(order + positions, mask, 0)
    is_valid = scores == scores
    for axis in tl.static_range(2):
        first, second = tl.load(inputs + axis, mask, 0), tl.load(inputs + axis + 2, mask, 0)
        is_valid &= (tl.abs(first) < float("inf")) & (tl.abs(second) < float("inf"))
        tl.store(corners + axis * stride + positions, tl.minimum(first, second), mask)
        tl.store(corners + (axis + 2) * stride + positions, tl.maximum(first, second), mask)
    is_selected = scores > decode_threshold(threshold_bits, scores.dtype) if HAS_THRESHOLD else mask
    tl.store(is_candidate + positions, is_selected.to(tl.int8), mask)
    if tl.min(is_valid.to(tl.int32), 0) == 0:
        tl.atomic_max(invalid_flag, 1)


@triton.jit(do_not_specialize=_SCALAR_NAMES)
def mark_overlaps(
    corners, classes, overlaps, kept_counts, box_count, slab_index, max_output, threshold_bits, SLAB_SIZE: tl.constexpr
):
    """Set bit b of `overlaps[w, i]` if box `w * WORD_BITS + b` of the slab precedes box i and would suppress it."""
    tile, word = tl.program_id(0), tl.program_id(1)
    if (word <= tile) & (tl.load(kept_counts + slab_index) < max_output):
        start, lanes = slab_index.to(tl.int64) * SLAB_SIZE, tl.arange(0, WORD_BITS)
        # Adjacent threads hold adjacent rows, so that a word is packed mostly within a thread.
        rows, columns = start + tile * WORD_BITS + lanes[None, :], start + word * WORD_BITS + lanes[:, None]
        flags = compare_boxes(
            corners, classes, box_count, threshold_bits, rows, rows < box_count, columns, columns < box_count
        )
        outputs = overlaps + word * SLAB_SIZE + tile * WORD_BITS + lanes
        tl.store(outputs, pack_bits(flags & (columns < rows), lanes[:, None]))


@triton.jit(do_not_specialize=["box_count", "slab_index", "max_output"])
def sweep_slab(
    overlaps, is_candidate, order, kept_positions, kept_indices, kept_counts, box_count, slab_index, max_output,
    SLAB_SIZE: tl.constexpr,
):  # fmt: skip
    """Append the slab's kept boxes to `kept_positions` and `kept_indices`. One program runs the tiles in order."""
    start, kept_count = slab_index.to(tl.int64) * SLAB_SIZE, tl.load(kept_counts + slab_index)
    lanes, words = tl.arange(0, WORD_BITS), tl.arange(0, SLAB_SIZE // WORD_BITS)[:, None]
    kept_words = tl.zeros(words.shape, tl.int64)
    tile = tl.zeros((), tl.int32)
    while (tile * WORD_BITS < tl.minimum(box_count - start, SLAB_SIZE)) & (kept_count < max_output):
        rows = tile * WORD_BITS + lanes
        positions = start + rows
        earlier_overlaps = tl.load(overlaps + words * SLAB_SIZE + rows[None, :], words < tile, 0)
        tile_overlaps = tl.load(overlaps + tile * SLAB_SIZE + rows)
        indices = tl.load(order + positions, positions < box_count, 0)
        is_remaining = tl.load(is_candidate + positions, positions < box_count, 0) != 0
        is_remaining &= tl.max(((earlier_overlaps & kept_words) != 0).to(tl.int32), 0) == 0
        # A box depends only on earlier ones, so each iteration makes at least one more bit final, and the only fixed
        # point is the greedy result. The iteration count is the length of the longest chain of suppressions.
        kept_word, previous_word = pack_bits(is_remaining, lanes), tl.zeros((), tl.int64)
        while kept_word != previous_word:
            previous_word = kept_word
            kept_word = pack_bits(is_remaining & ((tile_overlaps & previous_word) == 0), lanes)
        kept_words = tl.where(words == tile, kept_word, kept_words)
        kept_bits = ((kept_word >> lanes.to(tl.int64)) & 1).to(tl.int32)
        outputs = kept_count + tl.cumsum(kept_bits, 0) - 1
        tl.store(kept_positions + outputs, positions, kept_bits != 0)
        tl.store(kept_indices + outputs, indices, kept_bits != 0)
        kept_count += tl.sum(kept_bits, 0)
        tile += 1
    tl.store(kept_counts + slab_index + 1, kept_count)


@triton.jit(do_not_specialize=_SCALAR_NAMES)
def suppress_later_boxes(
    corners, classes, is_candidate, kept_positions, kept_counts, box_count, slab_index, max_output, threshold_bits,
    SLAB_SIZE: tl.constexpr, BLOCK_SIZE: tl.constexpr,
):  # fmt: skip
    """Clear `is_candidate` for the boxes after the slab that one of its kept boxes suppresses."""
    first, end = tl.load(kept_counts + slab_index), tl.load(kept_counts + slab_index + 1)
    if end < max_output:
        start = (slab_index.to(tl.int64) + 1) * SLAB_SIZE + tl.program_id(0).to(tl.int64) * BLOCK_SIZE
        rows = start + tl.arange(0, BLOCK_SIZE)[None, :]
        flags = tl.zeros((WORD_BITS, BLOCK_SIZE), tl.int1)
        while first < end:
            entries = first + tl.arange(0, WORD_BITS)[:, None]
            columns = tl.load(kept_positions + entries, entries < end, 0)
            flags |= compare_boxes(
                corners, classes, box_count, threshold_bits, rows, rows < box_count, columns, entries < end
            )
            first += WORD_BITS
        is_suppressed = tl.max(flags.to(tl.int32), 0, keep_dims=True) != 0
        tl.store(is_candidate + rows, 0, is_suppressed & (rows < box_count))
