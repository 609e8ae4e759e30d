"""Constants that Python and the compiled modules share."""

cpdef enum:
    MAX_RANK = 8
    MAX_LEVELS = 8  # feature maps of a multi-scale RoiAlign

cpdef enum DTypeCode:
    FLOAT32
    FLOAT64
    FLOAT16
    BFLOAT16
    UINT8
    INT8
    UINT16
    INT16
    UINT32
    INT32
    UINT64
    INT64

cpdef enum RoiMode:
    AVERAGE
    MAX_CORNER
    MAX_SAMPLE
