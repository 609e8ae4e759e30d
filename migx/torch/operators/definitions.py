"""The table of the custom operators. Their parameters have the names of those of the NumPy functions."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from migx import functional
from migx.torch.operators import decompositions, onnx_export, result_sizes

Options = dict[str, Any]


@dataclasses.dataclass(frozen=True, eq=False)
class Definition:
    """What differs between operators. Callbacks take tensors as a flat list, in which a `Tensor[]` is unpacked."""

    name: str
    function: Callable[..., Any]  # the NumPy function, which validates the options and creates the migx operator
    tensor_schema: str  # only the first may be a `Tensor[]`
    option_schema: str
    infer_sizes: Callable[[Any, Sequence[Tensor], Options], Sequence[Any]]  # of each result, possibly symbolic
    export_onnx: Callable[..., Any] | None = None  # see `onnx_export`
    result_schema: str = "Tensor"
    is_differentiable: bool = True
    constant_count: int = 0  # the number of trailing tensors that get no gradient
    is_linear: Callable[[Options], bool] = lambda _: False  # in the other tensors, together
    decompose: Callable[..., Tensor] | None = None  # in PyTorch's operators, for other derivatives and for ONNX
    compute_gradient: Callable[..., Tensor] | None = None  # replaces the gradient operator, if migx has none
    has_wrt_option: bool = False  # the gradient operator can compute the gradient of only one tensor
    keeps_memory_format: bool = True  # results have that of the first tensor, and gradients that of their input
    has_batch_axis: bool = False  # all tensors and results start with an axis of independent items

    @functools.cached_property
    def tensor_names(self) -> list[str]:
        return [parameter.split()[1] for parameter in self.tensor_schema.split(", ")]

    def group_tensors(self, tensors: Sequence[Any]) -> list[Any]:
        """Return one argument for each tensor parameter, from a flat list."""
        if not self.tensor_schema.startswith("Tensor[]"):
            return list(tensors)
        list_length = len(tensors) - self.constant_count
        return [list(tensors[:list_length]), *tensors[list_length:]]

    def split_constants[T](self, tensors: Sequence[T]) -> tuple[Sequence[T], Sequence[T]]:
        """Split `tensors` into those that get a gradient and those that do not."""
        variable_count = len(tensors) - self.constant_count
        return tensors[:variable_count], tensors[variable_count:]


def _call_attention(level_sizes: Sequence[int], **arguments: Any) -> Any:
    return functional.deformable_attention(level_sizes=decompositions.pair_sides(level_sizes), **arguments)


_WINDOW = (
    "int[] kernel_size, int[]? stride, int[]? padding, int[]? out_pads, int[]? dilation, int[]? in_dilations, "
    "str auto_pad, bool ceil_mode"
)
_RESIZE = (
    "float[]? scale_factor, SymInt[]? size, int[]? axes, str mode, str nearest_mode, "
    "str coordinate_transformation_mode, str? preset, bool? antialias, float? cubic_coeff_a, bool? exclude_outside, "
    "float[]? roi, float extrapolation_value, str keep_aspect_ratio_policy"
)
_BOXES = "Tensor rois, Tensor batch_index"
_SAMPLES = "int sampling_ratio, bool aligned, str mode"

_define_roi_align = functools.partial(
    Definition,
    infer_sizes=result_sizes.infer_roi_sizes,
    constant_count=2,
    is_linear=lambda options: options["mode"] == "avg",
)
_define_pool = functools.partial(
    Definition,
    tensor_schema="Tensor t",
    infer_sizes=result_sizes.infer_pooled_sizes,
    export_onnx=onnx_export.export_pool,
    has_batch_axis=True,
)
_define_adaptive_pool = functools.partial(
    _define_pool, infer_sizes=result_sizes.infer_adaptive_sizes, export_onnx=onnx_export.export_global_pool
)


def _define_max_pools(name: str, define: Callable[..., Definition], option_schema: str) -> list[Definition]:
    """Return the definitions without and with indices. An index includes the batch index."""
    pool = define(name, getattr(functional, name), option_schema=f"{option_schema}, str storage_order")
    function = functools.partial(pool.function, return_indices=True)
    changes: Options = {"function": function, "result_schema": "(Tensor, Tensor)", "has_batch_axis": False}
    return [pool, dataclasses.replace(pool, name=f"{name}_with_indices", **changes)]


DEFINITIONS = [
    _define_roi_align(
        "roi_align", functional.roi_align, f"Tensor t, {_BOXES}", f"int[] output_size, float spatial_scale, {_SAMPLES}",
        export_onnx=onnx_export.export_roi_align,
    ),
    _define_roi_align(
        "multiscale_roi_align", functional.multiscale_roi_align, f"Tensor[] levels, {_BOXES}",
        f"int[] output_size, float[] spatial_scales, {_SAMPLES}, float canonical_scale, int canonical_level",
    ),
    _define_roi_align(
        "roi_align_rotated", functional.roi_align_rotated, f"Tensor t, {_BOXES}",
        "int[] output_size, float spatial_scale, int sampling_ratio, bool aligned, bool clockwise",
        is_linear=lambda _: True,
    ),
    _define_pool(
        "average_pool", functional.average_pool, option_schema=f"{_WINDOW}, bool count_include_pad",
        is_linear=lambda _: True,
    ),
    _define_pool(
        "lp_pool", functional.lp_pool, option_schema=f"{_WINDOW}, float p",
        compute_gradient=decompositions.compute_lp_pool_gradient,
    ),
    *_define_max_pools("max_pool", _define_pool, _WINDOW),
    _define_adaptive_pool(
        "adaptive_average_pool", functional.adaptive_average_pool, option_schema="SymInt[] output_size",
        is_linear=lambda _: True,
    ),
    *_define_max_pools("adaptive_max_pool", _define_adaptive_pool, "SymInt[] output_size"),
    Definition(
        "interpolate", functional.interpolate, "Tensor t", _RESIZE, result_sizes.infer_resized_sizes,
        onnx_export.export_resize, is_linear=lambda _: True,
    ),
    Definition(
        "interpolate_argmax", functional.interpolate_argmax, "Tensor t", f"{_RESIZE}, int axis",
        result_sizes.infer_argmax_sizes, onnx_export.export_resize_argmax, is_differentiable=False,
        keeps_memory_format=False,
    ),
    Definition(
        "grid_sample", functional.grid_sample, "Tensor t, Tensor grid",
        "str mode, str padding_mode, bool align_corners", result_sizes.infer_sampled_sizes,
        decompose=decompositions.decompose_grid_sample, has_wrt_option=True, has_batch_axis=True,
    ),
    Definition(
        "deformable_attention", _call_attention, "Tensor value, Tensor locations, Tensor weights",
        "SymInt[] level_sizes, int[]? point_counts", result_sizes.infer_attended_sizes,
        decompose=decompositions.decompose_attention, keeps_memory_format=False, has_batch_axis=True,
    ),
    Definition(
        "batched_nms", functional.nms, "Tensor boxes, Tensor scores, Tensor classes",
        "float iou_threshold, float? score_threshold, int? max_output", result_sizes.infer_nms_sizes,
        onnx_export.export_nms, is_differentiable=False, keeps_memory_format=False,
    ),
]  # fmt: skip
