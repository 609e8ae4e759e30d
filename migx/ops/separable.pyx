"""Launches of the separable pipeline, which pooling, resize and their linear gradients share."""

cimport cython
from libc.math cimport signbit

from migx.arrays cimport Layout, create_dense_layout, find_dtype_code, find_dtype_name
from migx.constants cimport DTypeCode
from migx.kernels.separable.plan cimport SeparablePlan
from migx.shape cimport Shape

from collections.abc import Sequence
from typing import Optional

import numpy as np

from migx.device.launch import Launch
from migx.dtypes import FLOAT32, FLOAT64, INT64
from migx.geometry.axis_table import AxisTable, build_adaptive_table

Tables = Sequence[Optional[AxisTable]]  # one per axis; None for an unchanged axis

cdef enum:
    MAX_ENCODED_ELEMENTS = 256

cdef dict encoded_elements = {}


cpdef select_compute_dtype(dtype, bint use_float64=False):
    """Return the narrowest compute dtype that represents every value of `dtype`.

    `use_float64` selects float64 where float32 would suffice.
    """
    cdef DTypeCode code = <DTypeCode>find_dtype_code(dtype)
    if code in (DTypeCode.INT64, DTypeCode.UINT64):
        return INT64
    return FLOAT64 if use_float64 or code in (DTypeCode.FLOAT64, DTypeCode.INT32, DTypeCode.UINT32) else FLOAT32


def encode_element(value, dtype):
    """Return the bytes of `value` as an element of `dtype`, rounded and saturated."""
    key = value, signbit(<double>value) != 0, find_dtype_name(dtype)  # 0.0 equals -0.0
    encoded = encoded_elements.get(key)
    if encoded is None:
        if dtype.kind in "iu":
            limits = np.iinfo(dtype)
            value = 0 if np.isnan(value) else round(min(max(value, limits.min), limits.max))
        if len(encoded_elements) >= MAX_ENCODED_ELEMENTS:
            encoded_elements.clear()
        with np.errstate(over="ignore"):
            encoded_elements[key] = encoded = np.array(value, dtype).tobytes()
    return encoded


@cython.boundscheck(True)
def create_separable_launch(
    name, inputs, output_shapes, axis_order, tables, reduction, device, empty_value=b"", storage_dtype=None,
    reduced_shape=None, *, compute_dtype=None, index_strides=None, power=0, plan_class=SeparablePlan, **plan_options,
):
    """Create a launch that reduces `inputs[0]` along each axis that has a table.

    `storage_dtype` reinterprets the elements of all operands, for launches that only copy elements.
    `reduced_shape` is the shape that `tables` produce, if the epilogue of `plan_class` changes it afterwards.
    """
    cdef Layout x = inputs[0]
    cdef Shape output = output_shapes[0]
    cdef tuple shape = tuple(reduced_shape or output.get_static_lens()), order = tuple(axis_order)
    cdef SeparablePlan plan
    if not any(tables) and all(shape):
        tables = list(tables)
        tables[order[0]] = build_adaptive_table(shape[order[0]], shape[order[0]])  # an identity table: a copy
    input_dtype = x.dtype if storage_dtype is None else storage_dtype
    compute_dtype = select_compute_dtype(input_dtype) if compute_dtype is None else compute_dtype
    if plan_class is SeparablePlan and not plan_options:  # passing keywords takes as long as planning
        kernel_plan = plan = SeparablePlan.__new__(SeparablePlan)
        plan.initialize(
            x.shape, shape, order, tuple(tables), reduction, input_dtype, compute_dtype, device, index_strides, power,
            empty_value, 0, len(inputs))
    else:
        kernel_plan = plan_class(
            input_shape=x.shape, output_shape=shape, axis_order=order, tables=list(tables), reduction=reduction,
            input_dtype=input_dtype, compute_dtype=compute_dtype, device=device, index_strides=index_strides,
            power=power, empty_value=empty_value, output_tensor=len(inputs), **plan_options)
    outputs = [create_dense_layout(output.dtype, output.get_static_lens(), order) for output in output_shapes]
    storage_dtypes = None if storage_dtype is None else [storage_dtype] * (len(inputs) + len(outputs))
    return Launch(name, kernel_plan, inputs, outputs, device, storage_dtypes)


def transpose_tables(tables):
    """Return the tables of the adjoint, which map output gradients to input gradients."""
    return [table and table.transpose() for table in tables]
