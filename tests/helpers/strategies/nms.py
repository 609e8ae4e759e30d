"""Random NMS inputs."""

import numpy as np
from hypothesis import strategies as st

iou_thresholds = st.sampled_from([0, 0.25, 0.3, 0.5, 0.9, 1])


def make_overlapping_boxes(box_count, seed=0, dtype="float32"):
    """Return boxes, scores and classes. The values are quantized, so that scores and IoUs tie."""
    rng = np.random.default_rng(seed)
    corners = rng.integers(-10, 20, (box_count, 2))
    boxes = np.hstack([corners, corners + rng.integers(0, 12, (box_count, 2))])
    return boxes.astype(dtype), (rng.integers(-9, 30, box_count) / 7).astype(dtype), rng.integers(-1, 3, box_count)
