"""The parameters that RoiAlign's plans pass to its kernels.

Geometry is (depth, height, width), with a depth of 1 for images. Kernels see a map as rows and columns: the rows of
a volume, and its rows of bins, are numbered consecutively through its slices.
"""

from migx.constants cimport MAX_LEVELS, RoiMode
from migx.geometry.roi_table cimport Box, RoiMap, RoiSampling
from migx.kernels.runtime.buffer_pool cimport Buffer
from migx.kernels.runtime.executor cimport KernelPlan, Region, Vertex
from migx.kernels.runtime.tensor cimport CACHE_LINE, prefetch
from migx.kernels.separable.kernel_api cimport KernelTable

cdef enum:
    MAX_PLANAR_CHANNELS = 3  # for `run_planar_grad`

cdef struct RoiParams:
    KernelTable kernels
    RoiSampling sampling
    RoiMode mode
    int rank  # of the spatial axes
    bint channels_last, pooled_channels_last
    bint is_backward, streams_output
    bint is_planar  # too few channels to fill a vector, so the kernel vectorizes over columns
    bint builds_tables_lazily  # each box is visited about once, so its vertex builds its tables, on the same core
    Py_ssize_t channel_count, batch_size
    Py_ssize_t bin_counts[3]
    RoiMap maps[MAX_LEVELS]
    int level_count, canonical_level
    double canonical_scale
    int map_tensor, gradient_tensor, roi_tensor, pooled_tensor  # indices in `tensors`; batch_indices follows rois
    Box* boxes
    Box** sorted_boxes  # a vertex's range of boxes indexes this array
    Py_ssize_t box_count
    Py_ssize_t max_column_count  # of the columns read and of the bins in a row, over all boxes
    Py_ssize_t max_width  # of a box, in pixels
    Py_ssize_t vector_bytes, buffer_bytes, accumulator_bytes  # accumulator_bytes: per gradient pixel
    Py_ssize_t sort_band_height  # boxes that begin in the same band of this many rows are sorted from left to right
    Py_ssize_t lazy_table_bytes  # of the largest tables that a vertex builds

# The initialized columns of a gradient row, and the number of terms added since its last flush.
cdef struct DirtyRange:
    int begin, end, term_count
    bint is_flushed

cdef struct RoiScratch:
    Box box  # the box whose tables are in `tables`
    char* tables
    char* column_sums  # results of the vertical reduction, for some rows of bins
    char* bin_buffer  # results of the horizontal reduction, or dy
    char* aux_buffer  # per bin or column: the argmax tap, or the Kahan compensation
    char* stream_buffer  # output planes that await non-temporal stores
    char* row_cache  # map rows with one vector of channels per pixel; for the planar kernel, its permute table
    char** cached_rows  # by row: its address in the cache, or NULL
    int* slot_rows  # by cache slot: its row, or -1
    char* sums  # gradient rows, with the layout of the cache
    char* flushed_sums  # see `flush_partial_sums`
    char* dirty_ranges  # a DirtyRange per gradient row
    Py_ssize_t total_bytes


cdef class RoiPlanFactory(KernelPlan):
    cdef RoiParams template
    cdef str name, kernel_name
    cdef Py_ssize_t tile_count, tile_bytes

    cdef int add_vertices(self, RoiPlan plan) except -1


cdef class RoiPlan(KernelPlan):
    cdef RoiParams roi_params
    cdef Buffer boxes, tables
    cdef str kernel_name


cdef inline Py_ssize_t get_tensor_axis(const RoiParams* params, int dim) noexcept nogil:
    """Return the tensor axis of (depth, height, width)[dim]."""
    return dim + params.rank - 1


cdef inline Py_ssize_t get_first_row(const RoiParams* params, const Region* region, Py_ssize_t height) noexcept nogil:
    return region.begin[2] if params.rank == 2 else region.begin[2] * height + region.begin[3]


cdef inline Py_ssize_t get_end_row(const RoiParams* params, const Region* region, Py_ssize_t height) noexcept nogil:
    return region.end[2] if params.rank == 2 else (region.end[2] - 1) * height + region.end[3]


cdef inline Py_ssize_t get_column_count(const RoiParams* params, const Region* region) noexcept nogil:
    return region.end[params.rank + 1] - region.begin[params.rank + 1]


cdef inline void prefetch_tables(const RoiParams* params, Py_ssize_t i, Py_ssize_t end) noexcept nogil:
    """Prefetch for the sorted boxes after box `i` and before `end`, which are not in memory order."""
    cdef Py_ssize_t offset
    if i + 2 < end:
        for offset from 0 <= offset < (6 if params.builds_tables_lazily else 3) * CACHE_LINE by CACHE_LINE:
            prefetch(<char*>params.sorted_boxes[i + 2] + offset)
    if i + 1 < end and not params.builds_tables_lazily:
        for offset from 0 <= offset < 12 * CACHE_LINE by CACHE_LINE:
            prefetch(params.sorted_boxes[i + 1].table_memory + offset)


cdef inline Py_ssize_t get_top_row(const RoiParams* params, const Box* box) noexcept nogil:
    return box.begin[0] * params.maps[box.level].shape[1] + box.begin[1]


cdef inline Py_ssize_t get_bottom_row(const RoiParams* params, const Box* box) noexcept nogil:
    return (box.end[0] - 1) * params.maps[box.level].shape[1] + box.end[1] if box.column_count else 0


cdef inline double estimate_box_cycles(const Box* box) noexcept nogil:
    """Estimate the cycles for one vector of channels."""
    cdef double bin_row_cycles = 0.7 * box.column_tap_count + 4 * box.columns.output_count
    return 100 + 0.7 * box.row_tap_count * box.column_count + box.rows.output_count * bin_row_cycles


cdef int sort_boxes(RoiParams* params, Py_ssize_t strip_width, Py_ssize_t max_height) except -1
cdef const Box* load_box(const RoiParams* params, Py_ssize_t i, Py_ssize_t end, RoiScratch* scratch) noexcept nogil
cdef RoiScratch partition_roi_scratch(const RoiParams* params, const Vertex* vertex, char* memory) noexcept nogil
