"""Dtypes, random arrays and memory layouts."""

import ml_dtypes
import numpy as np

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOAT_DTYPES = [np.dtype("float32"), np.dtype("float64"), np.dtype("float16"), BFLOAT16]
SMALL_INTEGER_DTYPES = [np.dtype(name) for name in ("u1", "i1", "u2", "i2")]
DTYPES = FLOAT_DTYPES + SMALL_INTEGER_DTYPES + [np.dtype(name) for name in ("u4", "i4", "u8", "i8", "?")]


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def make_random_array(shape, dtype="float32", seed=0):
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind in "iu":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    return rng.integers(0, 2, shape).astype(bool) if dtype.kind == "b" else rng.standard_normal(shape).astype(dtype)


def channels_last(array):
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(array, 1, -1)), -1, 1)


def make_views(x):
    """Return arrays equal to `x` in various memory layouts, by name."""
    unaligned = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    unaligned[...] = x
    read_only = x.copy()
    read_only.flags.writeable = False
    padded = np.pad(x, [(1, 2)] * x.ndim, constant_values=77)
    crop = (slice(1, -2),) * x.ndim
    return {
        "cropped": padded[crop],
        "cropped channels-last": channels_last(padded)[crop],
        "strided": np.repeat(x, 2, axis=-1)[..., ::2],
        "flipped": np.flip(np.flip(x).copy()),
        "flipped rows": np.flip(np.flip(x, -2).copy(), -2),
        "fortran": np.asfortranarray(x),
        "unaligned": unaligned,
        "read-only": read_only,
        "byte-swapped": x.astype(x.dtype.newbyteorder()),
        "buffer": memoryview(x),
    }


def make_random_boxes(count, spatial_shape, image_count=1, seed=0, scale=1.0, dtype="float32"):
    """Return boxes and batch indices. Some boxes cross the border, are flipped, or are pixel-aligned to cause ties."""
    rng, extent = np.random.default_rng(seed), np.array(spatial_shape[::-1])
    corner = rng.uniform(-0.3, 1.1, (count, len(spatial_shape))) * extent
    sides = rng.uniform(-0.1, 1, corner.shape) * extent * rng.choice([0.1, 0.5, 1.5], (count, 1))
    rois = np.hstack([corner, corner + sides])
    rois[::3] = np.round(rois[::3])
    return (rois / scale).astype(dtype), rng.integers(0, image_count, count)
