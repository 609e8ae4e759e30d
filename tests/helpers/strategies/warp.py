"""Seeded random warps."""

import numpy as np

import migx
from migx.ops.warp.filters import BORDER_MODES, MODES
from tests.helpers.arrays import DTYPES, make_random_array


def make_matrix(rng, rank, is_projective=False, is_dyadic=False):
    """A dyadic matrix gives whole positions and ties."""
    matrix = np.eye(rank + 1) + rng.normal(0, rng.choice([0.05, 0.6]), (rank + 1, rank + 1))
    matrix[:rank, rank], matrix[rank] = rng.normal(0, 4, rank), [*rng.normal(0, 0.01, rank), 1]
    return np.round(matrix[:rank] * 4) / 4 if is_dyadic else matrix[: rank + is_projective]


def make_warp_call(seed):
    """Return a `warp` or `remap` operator and its inputs, with any axis order."""
    rng = np.random.default_rng(seed)
    rank, mode = rng.choice([1, 2, 2, 2, 3]), str(rng.choice([*MODES, *["linear"] * 4, "cubic", "nearest"]))
    rank = min(rank, 2) if mode == "lanczos4" else rank
    lengths = [[1, 2, 30, 700], [1, 2, 5, 23, 40, 40], [2, 9, 14]][rank - 1]
    other_shape = rng.choice([1, 2, 3, 3, 4, 5, 9, 17], rng.integers(3))
    if rng.random() < 0.04:
        other_shape, lengths = [300], lengths[:3]
    shape = [*rng.choice(lengths, rank), *other_shape]
    order = rng.permutation(len(shape)) if rng.random() < 0.6 else np.arange(len(shape))
    dtype = DTYPES[rng.choice(len(DTYPES) if mode == "nearest" else [0, 0, 1, 2, 3, 4, 4, 4, 5, 6, 7])]
    t = make_random_array([shape[i] for i in order], dtype, seed)
    axes = np.argsort(order)[:rank].tolist()
    if rng.random() < 0.3:
        memory_order = rng.permutation(t.ndim)
        t = np.ascontiguousarray(t.transpose(memory_order)).transpose(np.argsort(memory_order))
    t = np.flip(t, rng.integers(t.ndim)) if rng.random() < 0.15 else t
    channel_count = ([length for axis, length in enumerate(t.shape) if axis not in axes] or [1])[-1]
    attributes = {"axes": axes, "mode": mode, "border_mode": str(rng.choice([*BORDER_MODES, "constant"]))}
    attributes["border_value"] = rng.integers(0, 2 if dtype.kind == "b" else 4, rng.choice([1, channel_count])).tolist()
    size, is_dyadic = rng.choice(lengths, rank).tolist(), rng.random() < 0.3
    if rng.random() < 0.4:
        coordinates = np.tensordot(make_matrix(rng, rank, False, is_dyadic), [*np.indices(size), np.ones(size)], 1)
        coordinates = coordinates.astype(rng.choice(["f4", "f8"]), rng.choice(["C", "C", "F"]))
        return migx.op("remap", **attributes), t, *(coordinates if rank > 1 and rng.random() < 0.3 else [coordinates])
    is_projective, is_batched = rng.random() < 0.3, 0 not in axes and rng.random() < 0.3
    matrices = np.array([make_matrix(rng, rank, is_projective, is_dyadic) for _ in range(len(t) if is_batched else 1)])
    return migx.op("warp", size=size, **attributes), t, matrices if is_batched else matrices[0]
