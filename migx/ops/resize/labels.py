"""The resize of label maps."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from migx.arrays import Layout, infer_axis_order
from migx.device import Device
from migx.device.launch import Launch
from migx.dtypes import FLOAT32, INTEGER_DTYPES, Array
from migx.errors import ArgumentError
from migx.kernels.separable.labels import ResizeLabelsPlan
from migx.ops.operation import ResultShape, as_tuple
from migx.ops.resize.resize import Resize
from migx.ops.separable import encode_element
from migx.shape import Shape, check_shapes

# Scores this close to the highest tie with it. The scores of an output sum to 1.
TIE_TOLERANCE = 2.0**-30


class ResizeLabels(Resize):
    """Computes the argmax of the resized one-hot encoding of x. See `migx.interpolate_labels`.

    Inputs: as for `Resize`. With mode "nearest" a window holds one label, so the operator is a plain resize.
    """

    name: ClassVar[str] = "resize_labels"

    def compute_shape(self, inputs: Sequence[Shape]) -> Shape:
        check = check_shapes(self, inputs).has("labels", "sizes or scales", "roi", optional=2)
        labels = check.dtype("labels", (*INTEGER_DTYPES, "bool"))["labels"]
        label = np.frombuffer(encode_element(self.extrapolation_value, labels.dtype), labels.dtype, 1)[0]
        if label != self.extrapolation_value:
            raise ArgumentError(
                f"{self.name}: extrapolation_value: expected a label of type {labels.dtype}, "
                f"got {self.extrapolation_value}"
            )
        # The interpolated values are one-hot, so the restrictions of `Resize` do not apply to the labels' dtype.
        return Shape(labels.dtype, super().compute_shape([Shape(FLOAT32, labels.lens), *inputs[1:]]).lens)

    def ensure_layouts(self, inputs: Sequence[Array]) -> Sequence[Array]:
        return super().ensure_layouts(inputs) if self.mode == "nearest" else inputs

    def create_launch(self, inputs: Sequence[Layout], shape: ResultShape, device: Device) -> Launch:
        [labels], [resized] = inputs, as_tuple(shape)
        if self.mode == "nearest" or not resized.nbytes:
            return super().create_launch(inputs, shape, device)
        axis_order = infer_axis_order(labels)
        kernel_plan = ResizeLabelsPlan(
            output_shape=resized.static_lens,
            axis_order=axis_order,
            tables=self.build_axis_tables(labels.shape),
            dtype=labels.dtype,
            empty_label=encode_element(self.extrapolation_value, labels.dtype),
            tie_tolerance=TIE_TOLERANCE,
            device=device,
        )
        output = Layout.create_dense(labels.dtype, resized.static_lens, axis_order)
        return Launch(self.name, kernel_plan, inputs, [output], device)
