"""The gradient of average RoiAlign: one kernel builds the transposed tap tables, and another gathers through them.

Each table has an axis of 2, for rows and for columns. Only the cells within a box's bounds are written and read.

    map_indices  (R,)                     level * batch_size + image, or -1 for an invalid box
    bounds       (2, 3, R)                the first cell, the end cell, and the most bins that a cell takes
    first_bins   (2, R, max_size)         of each cell
    weights      (2, R, max_size, max_bin_count)
"""

import triton
import triton.language as tl

from migx.gpu.kernels.layout import compute_offsets, split_program_id
from migx.gpu.kernels.roi_geometry import compute_bins, find_samples, load_box, locate_samples


@triton.jit(
    do_not_specialize=[
        "box_count", "max_size", "box_stride", "coordinate_stride", "index_stride", "batch_size", "level_count",
        "output_height", "output_width", "sampling_ratio",
    ]
)  # fmt: skip
def build_box_tables(
    map_indices, bounds, first_bins, weights, box_count, max_size, map_sizes,
    rois, box_stride, coordinate_stride, batch_indices, index_stride, batch_size, scales, min_areas, level_count, shift,
    output_height, output_width, sampling_ratio, BLOCK_CELLS: tl.constexpr, BLOCK_BINS: tl.constexpr,
):  # fmt: skip
    """Each program writes one axis of one box. `map_sizes` has the height and width of each level."""
    dtype: tl.constexpr = weights.dtype.element_ty
    box, axis = tl.program_id(0), tl.program_id(1)
    level, image, top, left, box_height, box_width = load_box(
        box, rois, box_stride, coordinate_stride, batch_indices, index_stride, batch_size, scales, min_areas,
        level_count, shift,
    )  # fmt: skip
    tl.store(map_indices + box, tl.where(image >= 0, level * batch_size + image, -1), axis == 0)
    if image < 0:
        return
    start, size = tl.where(axis == 0, top, left), tl.load(map_sizes + 2 * level + axis)
    bin_count, max_bin_count = tl.where(axis == 0, output_height, output_width), tl.maximum(output_height, output_width)
    bin_size, sample_count = compute_bins(tl.where(axis == 0, box_height, box_width), bin_count, sampling_ratio, shift)
    end = start + bin_count * bin_size
    scan_start = tl.minimum(tl.maximum(tl.minimum(start, end) - 1, 0.0), size).to(tl.int32)
    scan_end = tl.minimum(tl.minimum(tl.maximum(tl.maximum(start, end) + 3, 0.0), size).to(tl.int32), size)
    first_cell, end_cell, tap_count = size, tl.zeros((), tl.int32), tl.zeros((), tl.int32)
    for cell_offset in range(scan_start, scan_end, BLOCK_CELLS):
        cells = cell_offset + tl.arange(0, BLOCK_CELLS)[:, None]
        entries, is_cell = (axis.to(tl.int64) * box_count + box) * max_size + cells, cells < scan_end
        firsts, ends = tl.zeros(cells.shape, tl.int32) + bin_count, tl.zeros(cells.shape, tl.int32)
        for bin_offset in range(0, bin_count, BLOCK_BINS):
            bins = bin_offset + tl.arange(0, BLOCK_BINS)[None, :]
            origins, mask = start + bins * bin_size, is_cell & (bins < bin_count)
            first_samples, counts = find_samples(origins, bin_size, sample_count, sampling_ratio, cells - 1, 2.0)
            total = tl.zeros((BLOCK_CELLS, BLOCK_BINS), dtype)
            for i in range(tl.max(counts)):
                low_cells, low_weights, high_weights = locate_samples(
                    origins, bin_size, sample_count, first_samples + i, size, mask & (i < counts), dtype
                )
                total += tl.where(cells == low_cells, low_weights, tl.where(cells == low_cells + 1, high_weights, 0.0))
            tl.store(weights + entries * max_bin_count + bins, total / tl.maximum(sample_count, 1.0).to(dtype), mask)
            firsts = tl.minimum(firsts, tl.min(tl.where(total != 0, bins, bin_count), 1)[:, None])
            ends = tl.maximum(ends, tl.max(tl.where(total != 0, bins + 1, 0), 1)[:, None])
        tl.store(first_bins + entries, firsts, is_cell)
        first_cell = tl.minimum(first_cell, tl.min(tl.where(ends > 0, cells, size)))
        end_cell = tl.maximum(end_cell, tl.max(tl.where(ends > 0, cells + 1, 0)))
        tap_count = tl.maximum(tap_count, tl.max(ends - firsts))
    bounds += 3 * axis * box_count + box
    tl.store(bounds, first_cell)
    tl.store(bounds + box_count, end_cell)
    tl.store(bounds + 2 * box_count, tap_count)


@triton.jit
def overlap_tile(bounds, box_count, top, left, height, width, mask):
    """Return whether the boxes at the pointers `bounds` overlap a tile. Those that `mask` excludes do not."""
    first_rows, end_rows = tl.load(bounds, mask, 0), tl.load(bounds + box_count, mask, 0)
    first_columns, end_columns = tl.load(bounds + 3 * box_count, mask, 0), tl.load(bounds + 4 * box_count, mask, 0)
    return (first_rows < top + height) & (end_rows > top) & (first_columns < left + width) & (end_columns > left)


@triton.jit(
    do_not_specialize=["first_map_index", "height", "width", "box_count", "max_size", "output_height", "output_width"]
)
def gather_box_gradients(
    dy, dx, first_map_index, height, width, channel_count, map_indices, bounds, first_bins, weights, box_count,
    max_size, output_height, output_width, IS_DX_CHANNELS_LAST: tl.constexpr, BLOCK_BOXES: tl.constexpr,
    TILE_HEIGHT: tl.constexpr, TILE_WIDTH: tl.constexpr, BLOCK_CHANNELS: tl.constexpr,
):  # fmt: skip
    """Each program owns a tile of `dx`, and adds the boxes that overlap it in their order. `dy` is channels-last."""
    tile_column_count = tl.cdiv(width, TILE_WIDTH)
    tile_count = tl.cdiv(height, TILE_HEIGHT) * tile_column_count
    image, tile, channels = split_program_id(tile_count, channel_count, BLOCK_CHANNELS)
    top, left = tile // tile_column_count * TILE_HEIGHT, tile % tile_column_count * TILE_WIDTH
    pixels = tl.arange(0, TILE_HEIGHT * TILE_WIDTH)[:, None]
    rows, columns = top + pixels // TILE_WIDTH, left + pixels % TILE_WIDTH
    mask = (rows < height) & (columns < width) & (channels < channel_count)
    bin_count, max_bin_count = output_height * output_width, tl.maximum(output_height, output_width)
    total = tl.zeros((TILE_HEIGHT * TILE_WIDTH, BLOCK_CHANNELS), weights.dtype.element_ty)
    for box_offset in range(0, box_count, BLOCK_BOXES):
        boxes = box_offset + tl.arange(0, BLOCK_BOXES)
        overlaps = tl.load(map_indices + boxes, boxes < box_count, -1) == first_map_index + image
        overlaps = overlap_tile(bounds + boxes, box_count, top, left, TILE_HEIGHT, TILE_WIDTH, overlaps)
        box = tl.min(tl.where(overlaps, boxes, box_count))
        while box < box_count:
            is_inside = overlap_tile(bounds + box, box_count, rows, columns, 1, 1, box >= 0)
            row_entries = box.to(tl.int64) * max_size + rows
            column_entries = (box.to(tl.int64) + box_count) * max_size + columns
            first_rows = tl.load(first_bins + row_entries, is_inside, output_height)
            first_columns = tl.load(first_bins + column_entries, is_inside, output_width)
            row_table, column_table = weights + row_entries * max_bin_count, weights + column_entries * max_bin_count
            column_tap_count = tl.load(bounds + 5 * box_count + box)
            for i in range(tl.load(bounds + 2 * box_count + box)):
                bin_rows = first_rows + i
                row_weights = tl.load(row_table + bin_rows, bin_rows < output_height, 0.0)
                for j in range(column_tap_count):
                    bin_columns = first_columns + j
                    products = row_weights * tl.load(column_table + bin_columns, bin_columns < output_width, 0.0)
                    bins = bin_rows * output_width + bin_columns
                    offsets = compute_offsets(box, bins, channels, bin_count, channel_count, True)
                    values = tl.load(dy + offsets, (products != 0) & (channels < channel_count), 0.0)
                    total = tl.fma(products, values.to(total.dtype), total)
            box = tl.min(tl.where(overlaps & (boxes > box), boxes, box_count))
    outputs = dx + compute_offsets(
        image, rows * width + columns, channels, height * width, channel_count, IS_DX_CHANNELS_LAST
    )
    tl.store(outputs, total.to(dx.dtype.element_ty), mask)
