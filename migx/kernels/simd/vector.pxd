"""The SIMD primitives of vector.h. `compute_t`, `index_t` and the constants differ between builds."""

cdef extern from "vector.h" nogil:
    ctypedef float compute_t
    ctypedef int index_t
    enum: LANES, VECTOR_BYTES, IS_INTEGER_BUILD, HAS_INVALID_FLAG

    ctypedef struct vec:
        pass
    ctypedef struct ivec:
        pass
    ctypedef struct mask:
        pass

    vec splat "v_splat"(compute_t)
    ivec splat_int "v_splat_int"(index_t)
    vec from_bits "v_from_bits"(ivec)
    ivec to_bits "v_to_bits"(vec)
    vec add "v_add"(vec, vec)
    vec sub "v_sub"(vec, vec)
    vec mul "v_mul"(vec, vec)
    vec divide "v_divide"(vec, vec)
    vec abs "v_abs"(vec)
    vec sqrt "v_sqrt"(vec)
    vec to_compute "v_to_compute"(ivec)
    ivec to_int "v_to_int"(vec)
    vec fma "v_fma"(vec, vec, vec)
    ivec iota "v_iota"()
    ivec or_int "v_or_int"(ivec, ivec)
    ivec add_int "v_add_int"(ivec, ivec)

    mask greater "v_greater"(vec, vec)
    mask equal "v_equal"(ivec, ivec)
    mask greater_or_nan "v_greater_or_nan"(vec, vec)
    vec select "v_select"(mask, vec, vec)
    mask mask_first_lanes "v_mask_first_lanes"(Py_ssize_t)
    bint any "v_any"(mask)
    vec max "v_max"(vec, vec)
    vec min "v_min"(vec, vec)
    bint clear_invalid_flag "v_clear_invalid_flag"()
    bint test_invalid_flag "v_test_invalid_flag"()
    vec max_propagate_nan "v_max_propagate_nan"(vec, vec)

    vec load "v_load"(const void*)
    Py_ssize_t optimization_barrier "v_optimization_barrier"(Py_ssize_t)
    vec force_register "v_force_register"(vec)
    vec load_partial "v_load_partial"(const void*, Py_ssize_t)
    void store "v_store"(void*, vec)
    void store_partial "v_store_partial"(void*, vec, Py_ssize_t)
    void stream "v_stream"(void*, vec)
    void fence "v_fence"()
    void prefetch "v_prefetch"(const void*)

    vec permute "v_permute"(vec, ivec)
    vec permute2 "v_permute2"(vec, vec, ivec)
    vec permute_bytes "v_permute_bytes"(vec, vec, bint, const ivec*, int)
    vec shuffle_bytes "v_shuffle_bytes"(vec, ivec)
    vec deinterleave_even "v_deinterleave_even"(vec, vec)
    vec deinterleave_odd "v_deinterleave_odd"(vec, vec)
    vec deinterleave_thirds "v_deinterleave_thirds"(vec, vec, vec)
    void load_strided "v_load_strided"(const void*, Py_ssize_t, vec*)
    void transpose "v_transpose"(vec*)
    vec flip_top_bit "v_flip_top_bit"(vec)

    ivec widen_alternate_bytes "v_widen_alternate_bytes"(ivec, bint)
    ivec interleave_int16 "v_interleave_int16"(ivec, ivec, bint)
    ivec add_pair_products "v_add_pair_products"(ivec, ivec, ivec)
    ivec narrow_alternate "v_narrow_alternate"(ivec, ivec, ivec)
    ivec narrow_blocks "v_narrow_blocks"(ivec, ivec, ivec)
    ivec narrow_to_uint8 "v_narrow_to_uint8"(ivec, ivec)
    void transpose_int16 "v_transpose_int16"(ivec*)
    void scatter_blocks "v_scatter_blocks"(char*, Py_ssize_t, ivec)

    vec load_float32 "v_load_float32"(const void*, Py_ssize_t)
    void store_float32 "v_store_float32"(void*, vec, Py_ssize_t)
    vec load_float16 "v_load_float16"(const void*, Py_ssize_t)
    void store_float16 "v_store_float16"(void*, vec, Py_ssize_t)
    vec load_bfloat16 "v_load_bfloat16"(const void*, Py_ssize_t)
    void store_bfloat16 "v_store_bfloat16"(void*, vec, Py_ssize_t)
    vec load_bytes "v_load_bytes"(const void*, Py_ssize_t)
    void store_bytes "v_store_bytes"(void*, vec, Py_ssize_t)
    vec load_uint8 "v_load_uint8"(const void*, Py_ssize_t)
    void store_uint8 "v_store_uint8"(void*, vec, Py_ssize_t)
    vec load_int8 "v_load_int8"(const void*, Py_ssize_t)
    void store_int8 "v_store_int8"(void*, vec, Py_ssize_t)
    vec load_uint16 "v_load_uint16"(const void*, Py_ssize_t)
    void store_uint16 "v_store_uint16"(void*, vec, Py_ssize_t)
    vec load_int16 "v_load_int16"(const void*, Py_ssize_t)
    void store_int16 "v_store_int16"(void*, vec, Py_ssize_t)
    vec load_uint32 "v_load_uint32"(const void*, Py_ssize_t)
    void store_uint32 "v_store_uint32"(void*, vec, Py_ssize_t)
    vec load_int32 "v_load_int32"(const void*, Py_ssize_t)
    void store_int32 "v_store_int32"(void*, vec, Py_ssize_t)
    void store_widened "v_store_widened"(void*, ivec, Py_ssize_t, Py_ssize_t, Py_ssize_t)
