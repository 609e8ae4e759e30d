"""Zero-copy launches of operators on PyTorch tensors, with results in memory that PyTorch owns."""

import functools
import operator
from collections.abc import Callable, Sequence

import torch

from migx.arrays import Layout, make_axis_order
from migx.device.buffer_view import view_address
from migx.device.device import get_active_device
from migx.dtypes import ALL_DTYPES, Array, DType, as_dtype, get_dtype_name
from migx.errors import DTypeError
from migx.ops import TiledOperation
from migx.torch.storages import MIN_POOLED_BYTES, allocate_pooled_tensor

_DTYPE_NAMES = {getattr(torch, name): name for name in ALL_DTYPES}
_TORCH_DTYPES = {name: dtype for dtype, name in _DTYPE_NAMES.items()}
MIN_VECTOR_CHANNELS = 8  # fewer channels do not fill a vector
MIN_SHUFFLED_ELEMENTS = 1 << 15  # below it, the extra calls take longer than `copy_` does
CPU = torch.device("cpu")
_empty_strided_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]  # skips the dispatcher
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_CHANNELS_LAST_AXES = {4: (1, 3, 2, 0), 5: (1, 4, 3, 2, 0)}  # from innermost to outermost


@functools.cache
def convert_dtype(dtype: torch.dtype) -> DType:
    """Return the NumPy dtype that corresponds to a PyTorch `dtype`."""
    if dtype not in _DTYPE_NAMES:
        raise DTypeError(f"migx has no kernels for {dtype}")
    return as_dtype(_DTYPE_NAMES[dtype])


def find_dense_format(tensor: torch.Tensor) -> torch.memory_format | None:
    if tensor.is_contiguous():
        return torch.contiguous_format
    channels_last = _CHANNELS_LAST.get(tensor.ndim)
    return channels_last if channels_last is not None and tensor.is_contiguous(memory_format=channels_last) else None


def suggest_memory_format(shape: Sequence[int], strides: Sequence[int]) -> torch.memory_format:
    """Return the memory format of PyTorch's result for an input, as its `is_strides_like_format` decides it."""
    if len(shape) not in _CHANNELS_LAST or not 0 < strides[1] <= strides[-1]:
        return torch.contiguous_format
    min_stride = 0
    for axis in _CHANNELS_LAST_AXES[len(shape)]:
        if not shape[axis] or strides[axis] < min_stride or (axis == 0 and min_stride == strides[1]):
            return torch.contiguous_format
        min_stride = strides[axis] * shape[axis]
    return _CHANNELS_LAST[len(shape)]


class TensorLayout:
    """What dispatch rules read from a tensor, each read once. Strides are in elements."""

    __slots__ = ("dense_format", "dtype", "element_count", "shape", "strides", "suggested_format")

    def __init__(self, tensor: torch.Tensor) -> None:
        self.dtype, self.shape, self.strides = tensor.dtype, tuple(tensor.shape), tensor.stride()
        self.element_count = tensor.numel()
        self.dense_format = find_dense_format(tensor)  # None if the tensor is dense in no memory format
        self.suggested_format = suggest_memory_format(self.shape, self.strides)

    def convert(self) -> Layout:
        """Return the layout that kernels take."""
        return Layout.from_element_strides(convert_dtype(self.dtype), self.shape, self.strides)


def create_dense_layout(dtype: DType, shape: Sequence[int], memory_format: torch.memory_format) -> Layout:
    """Return the layout of a new tensor in `memory_format`."""
    is_contiguous = memory_format is torch.contiguous_format
    return Layout.create_dense(dtype, shape, None if is_contiguous else make_axis_order(len(shape), 1))


def copy_to_format(tensor: torch.Tensor, memory_format: torch.memory_format) -> torch.Tensor:
    """Return a copy of the non-empty batch `tensor` with exactly the strides of `memory_format`.

    `channel_shuffle` transposes the matrix that each channels-last pixel holds, 2 to 13 times as fast as `copy_`.
    """
    is_transposed = find_dense_format(tensor) not in (None, memory_format)
    if (
        not is_transposed
        or tensor.shape[1] < MIN_VECTOR_CHANNELS
        or tensor.numel() < MIN_SHUFFLED_ELEMENTS
        or not tensor.is_floating_point()
    ):
        return tensor.clone(memory_format=memory_format)
    shape = tensor.shape
    size = tensor.numel() // shape[0]
    pixels = tensor.as_strided((shape[0], size, 1, 1), (size, 1, size, size))
    row_count = size // shape[1] if memory_format is torch.contiguous_format else shape[1]
    strides = create_dense_layout(convert_dtype(tensor.dtype), shape, memory_format).element_strides
    return torch.channel_shuffle(pixels, row_count).as_strided_(shape, strides)


class BatchInput:
    """A kernel's input whose images are dense in one memory format, with any stride between images.

    So a slice of channels or an expanded batch needs no copy.
    """

    __slots__ = ("layout", "memory_format", "needs_copy")

    def __init__(self, tensor: torch.Tensor, is_channels_last: bool = False) -> None:
        self.memory_format = _CHANNELS_LAST[tensor.ndim] if is_channels_last else torch.contiguous_format
        self.layout = create_dense_layout(convert_dtype(tensor.dtype), tensor.shape, self.memory_format)
        strides = (tensor.stride(0), *self.layout.element_strides[1:])
        self.needs_copy = any(n > 1 and a != b for n, a, b in zip(tensor.shape, tensor.stride(), strides, strict=True))
        if not self.needs_copy:
            self.layout = Layout.from_element_strides(self.layout.dtype, tensor.shape, strides)

    def convert(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return `tensor`, or its copy with `layout`."""
        return copy_to_format(tensor, self.memory_format) if self.needs_copy else tensor


class TensorLaunch:
    """A launch of `op` for tensors with `layouts`. Feature maps must be dense and share one memory format.

    Results have exactly the strides of `result_format` if `has_result_format`, and otherwise the kernel's axis order.
    """

    __slots__ = ("allocators", "has_result_format", "kernel_launch")

    def __init__(self, op: TiledOperation, layouts: Sequence[Layout], result_format: torch.memory_format) -> None:
        self.kernel_launch = op.validate_and_create_launch(layouts, get_active_device())
        self.has_result_format = True
        self.allocators = []
        for y in self.kernel_launch.outputs:
            expected = create_dense_layout(y.dtype, y.shape, result_format)
            has_format = y.has_same_strides(expected)
            self.has_result_format &= has_format
            self.allocators.append(create_allocator(expected if has_format else y))

    @property
    def table_bytes(self) -> int:
        return self.kernel_launch.table_bytes

    def __call__(self, *tensors: torch.Tensor | None) -> list[torch.Tensor]:
        """Run on `tensors` and return the results. An input whose values are not read may be None."""
        return self.run_on_pointers([None if tensor is None else tensor.data_ptr() for tensor in tensors])

    def allocate_results(self) -> list[torch.Tensor]:
        return [*map(operator.call, self.allocators)]

    def run_on_pointers(self, addresses: list[int | None]) -> list[torch.Tensor]:
        results = self.allocate_results()
        self.kernel_launch.run_on_pointers([*addresses, *map(torch.Tensor.data_ptr, results)])
        return results

    def run_unary(self, x: torch.Tensor, *_: object) -> torch.Tensor:
        """Run with one input and one result, avoiding the list operations that would dominate a small call."""
        y = self.allocators[0]()
        self.kernel_launch.run_on_pointers([x.data_ptr(), y.data_ptr()])
        return y

    def run_gradient(self, dy: torch.Tensor, *_: object) -> torch.Tensor:
        """Run a gradient operator whose second input, x, is not read."""
        dx = self.allocators[0]()
        self.kernel_launch.run_on_pointers([dy.data_ptr(), None, dx.data_ptr()])
        return dx


def view_as_numpy(tensor: torch.Tensor) -> Array:
    """Return a view of a contiguous `tensor`, valid only while the tensor is alive.

    `Tensor.numpy()` would make the tensor's storage non-resizable.
    """
    return view_address(tensor.data_ptr(), convert_dtype(tensor.dtype), tensor.shape)


def create_allocator(layout: Layout) -> Callable[[], torch.Tensor]:
    """Return a function that returns an uninitialized tensor with the dense `layout`."""
    strides, dtype = layout.element_strides, _TORCH_DTYPES[get_dtype_name(layout.dtype)]
    if layout.nbytes >= MIN_POOLED_BYTES:
        return functools.partial(allocate_pooled_tensor, layout.nbytes, layout.shape, strides, dtype)
    return functools.partial(_empty_strided_cpu, layout.shape, strides, dtype)
