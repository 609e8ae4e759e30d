"""The public functions. Each calls its in-memory counterpart on a module parameter to validate the arguments."""

import functools
from collections.abc import Callable
from typing import Any

import dask.array as da
from dask.base import compute

from migx import functional
from migx.arrays import as_array
from migx.dask.boxes import sample_boxes
from migx.dask.query_planning import apply_to_graph
from migx.dask.separable import resample_array
from migx.dask.warps import remap_array, warp_array
from migx.dtypes import as_dtype
from migx.errors import ArgumentError, DTypeError, ShapeError, format_value
from migx.ir import Instruction, Module
from migx.shape import Shape


def _create_instruction(function: Callable[..., Any], t: Any, *args: Any, **options: Any) -> Instruction:
    """Return the instruction that `function` adds to a module when a parameter replaces the Dask array `t`."""
    return _add_call(function, Module(), t, *args, **options)


def _add_call(function: Callable[..., Any], module: Module, t: Any, *args: Any, **options: Any) -> Instruction:
    if not isinstance(t, da.Array):
        raise DTypeError(f"{function.__name__}: t: expected a Dask array, got {format_value(type(t))}")
    if any(length != length for length in t.shape):  # an unknown length is NaN
        raise ShapeError(f"{function.__name__}: t: expected known lengths, got {t.shape}; call compute_chunk_sizes()")
    if options.get("out") is not None:
        raise ArgumentError(f"{function.__name__}: out: a lazy result has no memory to write to; use dask.array.store")
    shape = Shape(as_dtype(t.dtype, f"{function.__name__}: t: element type"), t.shape)
    result = function(module.add_parameter("t", shape), *args, **options)
    return result[0].inputs[0] if isinstance(result, tuple) else result


def _make_lazy(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function, assigned=("__name__", "__qualname__"))
    def call_lazily(t: Any, *args: Any, **options: Any) -> Any:
        return apply_to_graph(functools.partial(resample_array, _create_instruction(function, t, *args, **options)), t)

    call_lazily.__doc__ = (
        f"Compute `migx.{function.__name__}` lazily on the Dask array `t`.\n\n"
        "It takes the same arguments except `out`, and validates them when the graph is built. `t` may have any\n"
        "chunks of known sizes. Output chunks are regular and about as large as the input's; an axis whose length is\n"
        "unchanged keeps its chunks."
    )
    return call_lazily


interpolate = _make_lazy(functional.interpolate)
average_pool = _make_lazy(functional.average_pool)
max_pool = _make_lazy(functional.max_pool)
lp_pool = _make_lazy(functional.lp_pool)
adaptive_average_pool = _make_lazy(functional.adaptive_average_pool)
adaptive_max_pool = _make_lazy(functional.adaptive_max_pool)


def roi_align(t: Any, rois: Any, batch_index: Any, *args: Any, **options: Any) -> Any:
    """Compute `migx.roi_align` lazily on the Dask array `t`.

    It takes the same arguments except `out`. The boxes determine the task graph, so lazy `rois` and `batch_index` are
    computed immediately. Only the chunks of `t` that the boxes overlap are read.
    """
    boxes = compute(rois, batch_index, traverse=False)
    instruction = _create_instruction(functional.roi_align, t, *boxes, *args, **options)
    return apply_to_graph(functools.partial(sample_boxes, instruction), t)


def warp(t: Any, matrix: Any, *args: Any, **options: Any) -> Any:
    """Compute `migx.warp` lazily on the Dask array `t`.

    It takes the same arguments except `out`. Each task reads only the box of `t` that its chunk maps to.
    """
    instruction = _create_instruction(functional.warp, t, *compute(matrix, traverse=False), *args, **options)
    return apply_to_graph(functools.partial(warp_array, instruction), t)


def remap(t: Any, coordinates: Any, *args: Any, **options: Any) -> Any:
    """Compute `migx.remap` lazily on the Dask array `t`.

    It takes the same arguments except `out`. `coordinates` may be lazy too. The range of each of their chunks
    determines the task graph, so those ranges are computed immediately, one chunk at a time.
    """
    if isinstance(coordinates, list | tuple) and any(isinstance(item, da.Array) for item in coordinates):
        coordinates = da.stack(coordinates)
    elif not isinstance(coordinates, da.Array):
        coordinates = as_array(coordinates, "remap: coordinates")
    module = Module()
    parameter = module.add_parameter(
        "coordinates", Shape(as_dtype(coordinates.dtype, "remap: coordinates: element type"), coordinates.shape)
    )
    instruction = _add_call(functional.remap, module, t, parameter, *args, **options)
    return apply_to_graph(functools.partial(remap_array, instruction, coordinates=coordinates), t)
