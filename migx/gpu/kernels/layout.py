"""Addresses in dense planar and channels-last images, and the copy from the first layout to the second."""

import triton
import triton.language as tl


@triton.jit
def compute_offsets(image, pixels, channels, pixel_count, channel_count, IS_CHANNELS_LAST: tl.constexpr):
    if IS_CHANNELS_LAST:
        offsets = pixels.to(tl.int64) * channel_count + channels
    else:
        offsets = channels.to(tl.int64) * pixel_count + pixels
    return image.to(tl.int64) * pixel_count * channel_count + offsets


@triton.jit
def split_program_id(pixel_block_count, channel_count, BLOCK_CHANNELS: tl.constexpr):
    """Return this program's image, its pixel block, which varies fastest, and its channels as a row."""
    index, channel_block_count = tl.program_id(0) // pixel_block_count, tl.cdiv(channel_count, BLOCK_CHANNELS)
    channels = index % channel_block_count * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)[None, :]
    return index // channel_block_count, tl.program_id(0) % pixel_block_count, channels


@triton.jit(do_not_specialize=["pixel_count"])
def copy_to_channels_last(x, y, pixel_count, channel_count, BLOCK_PIXELS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr):
    block_count = (pixel_count - 1) // BLOCK_PIXELS + 1
    image, block, channels = split_program_id(block_count, channel_count, BLOCK_CHANNELS)
    pixels = block * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)[:, None]
    mask = (pixels < pixel_count) & (channels < channel_count)
    values = tl.load(x + compute_offsets(image, pixels, channels, pixel_count, channel_count, False), mask)
    tl.store(y + compute_offsets(image, pixels, channels, pixel_count, channel_count, True), values, mask)
