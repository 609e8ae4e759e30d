from migx.constants cimport RoiMode
from migx.geometry.taps cimport Taps

cdef enum:
    MAX_LIVE_ROWS = 4  # input rows that a kernel reads at a time

cdef struct RoiMap:
    Py_ssize_t shape[3]
    double scale
    int pyramid_level  # -log2(scale), rounded

# A box along one axis, in pixels of the feature map.
cdef struct RoiAxis:
    double start, bin_size, sample_count
    Py_ssize_t first_valid_bin, end_valid_bin  # the bins that may have a sample inside the map
    Py_ssize_t max_tap_count  # per bin

cdef struct Box:
    # The interpolation tables (pos_weight). An average has one tap per pixel that a bin touches. In the max modes
    # the taps are the corners of samples: two per column sample, and two or four per row sample.
    Taps rows
    Taps columns  # indices are relative to begin[2]
    const int* column_indices  # the columns to read, one per column tap; NULL if they are contiguous from begin[2]
    Py_ssize_t column_count  # 0 if the box is outside the map
    char* table_memory
    Py_ssize_t begin[3]  # the bounds of the pixels that the box reads
    Py_ssize_t end[3]
    Py_ssize_t index  # its row in `rois`
    Py_ssize_t level, image, group
    Py_ssize_t row_tap_count, column_tap_count
    RoiAxis axes[3]

# How boxes are sampled. Axes are (depth, height, width); an image has a depth of 1.
cdef struct RoiSampling:
    RoiMode mode
    int rank
    bint is_float32, aligned  # is_float32: positions are computed in float32
    int sampling_ratio
    const Py_ssize_t* bin_counts
    const RoiMap* maps  # by `Box.level`


cdef Py_ssize_t compute_roi_axes(const RoiSampling* sampling, Box* box, const double* corners) noexcept nogil
cdef void compute_roi_bounds(const RoiSampling* sampling, Box* box) noexcept nogil
cdef void build_box_tables(const RoiSampling* sampling, Box* box) noexcept nogil


cdef inline Py_ssize_t count_valid_bins(const RoiAxis* axis) noexcept nogil:
    return axis.end_valid_bin - axis.first_valid_bin


cdef inline Py_ssize_t get_end_tap(const Taps* taps, Py_ssize_t bin) noexcept nogil:
    return bin * taps.max_tap_count + taps.counts[bin]
