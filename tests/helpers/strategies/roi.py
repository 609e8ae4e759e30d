"""Random RoiAlign calls."""

from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st

import migx
from tests.helpers.arrays import FLOAT_DTYPES, channels_last, make_random_array, make_random_boxes
from tests.helpers.strategies import seeds

ROI_MODES = ["avg", "max", "max_interpolated"]


class RoiCall(NamedTuple):
    attributes: dict
    x: np.ndarray
    rois: np.ndarray
    index: np.ndarray
    dy: np.ndarray

    @property
    def forward(self):
        return migx.op("roialign", **self.attributes), self.x, self.rois, self.index

    @property
    def backward(self):
        return migx.op("roialign_grad", **self.attributes), self.dy, self.rois, self.index, self.x


def make_roi_call(
    shape, count, bins, seed=0, dtype="float32", channels_last_flags=(False, False), box_dtype="float32", **attributes
):
    attributes |= {"output_height": bins[0], "output_width": bins[1]}
    x, dy = make_random_array(shape, dtype, seed), make_random_array((count, shape[1], *bins), dtype, seed + 1)
    boxes = make_random_boxes(count, shape[2:], shape[0], seed, attributes.get("spatial_scale", 1), box_dtype)
    return RoiCall(
        attributes,
        channels_last(x) if channels_last_flags[0] else x,
        *boxes,
        channels_last(dy) if channels_last_flags[1] else dy,
    )


@st.composite
def roi_calls(draw, dtypes=FLOAT_DTYPES, modes=ROI_MODES, box_dtypes=("float32", "float64")):
    side = st.sampled_from([1, 2, 5, 16, 17, 33, 70])
    return make_roi_call(
        (draw(st.integers(1, 2)), draw(st.sampled_from([1, 2, 3, 5, 7, 16, 19, 40])), draw(side), draw(side)),
        draw(st.integers(1, 6)),
        (draw(st.integers(1, 5)), draw(st.sampled_from([1, 2, 3, 7, 17]))),
        draw(seeds),
        draw(st.sampled_from(dtypes)),
        (draw(st.booleans()), draw(st.booleans())),
        draw(st.sampled_from(box_dtypes)),
        coordinate_transformation_mode=draw(st.sampled_from(["half_pixel", "output_half_pixel"])),
        mode=draw(st.sampled_from(modes)),
        sampling_ratio=draw(st.sampled_from([0, 0, 1, 2, 2, 3, 9])),
        spatial_scale=draw(st.sampled_from([1.0, 0.25, 0.3])),
    )


def is_supported_by_torchvision(call):
    """torchvision sizes a buffer by the adaptive sample count, which is negative for a flipped box."""
    return call.attributes["sampling_ratio"] > 0 or (call.rois[:, 2:] >= call.rois[:, :2]).all()


torchvision_calls = roi_calls(dtypes=["float32"], modes=["avg"], box_dtypes=["float32"]).filter(
    is_supported_by_torchvision
)
