"""Reference resize of labels, which materializes their one-hot encoding."""

import dataclasses
import math

import numpy as np

from migx.dtypes import Array
from migx.ops import Resize, ResizeLabels
from migx.ops.resize.labels import TIE_TOLERANCE
from migx.targets.ref.resize import resize
from migx.targets.ref.target import register_reference


@register_reference(ResizeLabels)
def resize_labels(op: ResizeLabels, labels: Array) -> Array:
    resize_op = Resize(**op.reflect())
    values = np.unique(labels)
    one_hot = (labels[..., None] == values).astype(np.float64)
    axes, outside_score = tuple(op.get_resized_axes(labels.ndim)), math.nan if op.is_crop else 0.0
    scores = resize(dataclasses.replace(resize_op, axes=axes, extrapolation_value=outside_score), one_hot)
    winners = values[(scores >= scores.max(-1, keepdims=True) - TIE_TOLERANCE).argmax(-1)]
    nearest = resize(dataclasses.replace(resize_op, mode="nearest", antialias=False), labels)
    return np.where(np.isnan(scores[..., 0]), nearest, winners)  # outside a crop, `nearest` is the extrapolated label
