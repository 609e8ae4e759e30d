"""The operators. Importing an operator class registers its name for `migx.op`."""

from migx.ops.nms import Nms, NonMaxSuppression
from migx.ops.onnx_runtime import OnnxRuntime
from migx.ops.operation import Operation, op
from migx.ops.pooling.adaptive import AdaptivePooling, AdaptivePoolingGrad
from migx.ops.pooling.sliding import Pooling, PoolingGrad
from migx.ops.pooling.unpool import MaxUnpool
from migx.ops.resize.fused import ResizeAdd, ResizeArgMax
from migx.ops.resize.labels import ResizeLabels
from migx.ops.resize.preprocess import Preprocess
from migx.ops.resize.resize import Resize, ResizeGrad
from migx.ops.roi.align import RoiAlign, RoiAlignGrad
from migx.ops.roi.align3d import RoiAlign3d, RoiAlign3dGrad
from migx.ops.roi.multiscale import MultiScaleRoiAlign, MultiScaleRoiAlignGrad
from migx.ops.roi.paste import PasteMasks
from migx.ops.roi.regions import PsRoiAlign, PsRoiAlignGrad, RoiAlignRotated, RoiAlignRotatedGrad, RoiPool, RoiPoolGrad
from migx.ops.rotated import BoxIouRotated, NmsRotated
from migx.ops.sampling.attention import DeformableAttention, DeformableAttentionGrad
from migx.ops.sampling.columns import DeformColumns, DeformColumnsGrad
from migx.ops.sampling.grid import AffineGrid, GridSample, GridSampleGrad
from migx.ops.tensor.builtin import GetTupleElem, Identity
from migx.ops.tensor.concat import Concat
from migx.ops.tensor.elementwise import Add, Convert, Div, Floor, Mul, Relu, Sigmoid, Sub
from migx.ops.tensor.indexing import ArgMax, DimensionsOf, Gather, MergeRows
from migx.ops.tensor.views import Reshape, Slice, Squeeze, Transpose, Unsqueeze
from migx.ops.tiled import TiledOperation
from migx.ops.warp.splines import SplineFilter, SplineResample
from migx.ops.warp.warp import PadBorders, Remap, Warp

__all__ = [
    "AdaptivePooling",
    "AdaptivePoolingGrad",
    "Add",
    "AffineGrid",
    "ArgMax",
    "BoxIouRotated",
    "Concat",
    "Convert",
    "DeformColumns",
    "DeformColumnsGrad",
    "DeformableAttention",
    "DeformableAttentionGrad",
    "DimensionsOf",
    "Div",
    "Floor",
    "Gather",
    "GetTupleElem",
    "GridSample",
    "GridSampleGrad",
    "Identity",
    "MaxUnpool",
    "MergeRows",
    "Mul",
    "MultiScaleRoiAlign",
    "MultiScaleRoiAlignGrad",
    "Nms",
    "NmsRotated",
    "NonMaxSuppression",
    "OnnxRuntime",
    "Operation",
    "PadBorders",
    "PasteMasks",
    "Pooling",
    "PoolingGrad",
    "Preprocess",
    "PsRoiAlign",
    "PsRoiAlignGrad",
    "Relu",
    "Remap",
    "Reshape",
    "Resize",
    "ResizeAdd",
    "ResizeArgMax",
    "ResizeGrad",
    "ResizeLabels",
    "RoiAlign",
    "RoiAlign3d",
    "RoiAlign3dGrad",
    "RoiAlignGrad",
    "RoiAlignRotated",
    "RoiAlignRotatedGrad",
    "RoiPool",
    "RoiPoolGrad",
    "Sigmoid",
    "Slice",
    "SplineFilter",
    "SplineResample",
    "Squeeze",
    "Sub",
    "TiledOperation",
    "Transpose",
    "Unsqueeze",
    "Warp",
    "op",
]
