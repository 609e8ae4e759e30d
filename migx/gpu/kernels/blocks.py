"""The assignment of a dense (planes, pixels, channels) result to programs and threads."""

import math

import triton
import triton.language as tl

# Without a provably contiguous axis, Triton 3.6 assigns adjacent threads to a block's first axis, and 3.9 to its last.
# The planes take the opposite axis, so that accesses are coalesced. The pixels are axis 1.
CHANNEL_AXIS = tl.constexpr(0 if triton.__version__.startswith("3.6.") else 2)


# The largest channel count of each block shape: planes, pixels and channels.
_BLOCK_SHAPES = {1: (8, 128, 1), 4: (4, 64, 4), 32: (1, 32, 32), 64: (1, 16, 64), math.inf: (1, 8, 128)}
MAX_INT32_PIXELS = 1 << 30  # of a plane, for `locate_block` to index them in 32 bits


def select_block_shape(channel_count: int) -> tuple[int, int, int]:
    return next(shape for limit, shape in _BLOCK_SHAPES.items() if channel_count <= limit)


def count_blocks(
    plane_count: int, pixel_count: int, channel_count: int, block_shape: tuple[int, int, int]
) -> tuple[int, int]:
    """Return the number of programs, and the `group_stride` of `locate_block`."""
    group_stride = -(-plane_count // block_shape[0])
    return -(-group_stride * pixel_count // block_shape[1]) * -(-channel_count // block_shape[2]), group_stride


@triton.jit
def make_range(SIZE: tl.constexpr, AXIS: tl.constexpr):
    return tl.expand_dims(tl.expand_dims(tl.arange(0, SIZE), 1 - AXIS // 2), 2 - AXIS)


@triton.jit
def locate_block(
    plane_count, group_stride, pixel_count, channel_count,
    GROUP_SIZE: tl.constexpr, BLOCK_PIXELS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr,
):  # fmt: skip
    """Return the planes, pixels, channels and mask of this program's outputs.

    A block's pixels run on across planes, so that small planes fill it. Each thread holds GROUP_SIZE planes, which lie
    `group_stride` apart and share its table entries.
    """
    channel_block_count = tl.cdiv(channel_count, BLOCK_CHANNELS)
    channels = tl.program_id(0) % channel_block_count * BLOCK_CHANNELS + make_range(BLOCK_CHANNELS, CHANNEL_AXIS)
    start = (tl.program_id(0) // channel_block_count).to(tl.int64) * BLOCK_PIXELS
    pixels = (start % pixel_count).to(pixel_count.dtype) + tl.arange(0, BLOCK_PIXELS)[None, :, None]
    first_planes = start // pixel_count + pixels // pixel_count
    planes = first_planes + make_range(GROUP_SIZE, 2 - CHANNEL_AXIS).to(tl.int64) * group_stride
    mask = (first_planes < group_stride) & (planes < plane_count) & (channels < channel_count)
    return planes, pixels % pixel_count, channels, mask
