"""Support for `array.query-planning`, under which Dask arrays hold expressions instead of the graphs migx needs."""

from collections.abc import Callable
from typing import Any

import dask.array as da
from dask.array.core import Array as GraphArray
from dask.core import flatten
from dask.utils import key_split


def apply_to_graph(build: Callable[[GraphArray], Any], array: Any) -> Any:
    """Return `build(array)`, one array or a tuple, in the array class that Dask is configured to use."""
    if da.Array is GraphArray:
        return build(array)
    result = build(as_graph_array(array))
    return tuple(map(_convert_to_expression, result)) if isinstance(result, tuple) else _convert_to_expression(result)


def as_graph_array(array: Any) -> GraphArray:
    if isinstance(array, GraphArray):
        return array
    array = array.optimize()
    return GraphArray(dict(array.dask), array.name, array.chunks, array.dtype)


def _convert_to_expression(array: GraphArray) -> Any:
    from dask.array._array_expr._collection import from_graph  # `persist` rebuilds arrays with it

    keys = list(flatten(array.__dask_keys__()))
    return from_graph(dict(array.dask), array._meta, array.chunks, keys, key_split(array.name))
