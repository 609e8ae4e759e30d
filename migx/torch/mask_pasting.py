"""Replaces the Python function with which torchvision's Mask R-CNN pastes its masks. No dispatcher is below it."""

import functools
from typing import Any

import torch
from torch import Tensor
from torchvision.models.detection import roi_heads, transform

from migx import ops
from migx.arrays import Layout
from migx.dtypes import FLOAT64
from migx.torch.decisions import DispatchDecision
from migx.torch.fallback import EMPTY, FULL_PRECISION_DTYPES, INVALID, require_dtype, require_supported
from migx.torch.operators.calls import are_eager_cpu_tensors
from migx.torch.overrides import create_override
from migx.torch.tensor_launch import TensorLaunch, convert_dtype

_original = roi_heads.paste_masks_in_image


def _decide_paste(masks: Tensor, boxes: Tensor, height: int, width: int, padding: int) -> DispatchDecision:
    require_dtype(masks.dtype, FULL_PRECISION_DTYPES)
    require_supported(
        masks.ndim == 4 and masks.shape[1] == 1 and boxes.shape == (len(masks), 4) and padding >= 0, INVALID
    )
    require_supported(masks.numel() and height > 0 and width > 0, EMPTY)
    shape = len(masks), *(side + 2 * padding for side in masks.shape[2:])
    layouts = [Layout.create_dense(convert_dtype(masks.dtype), shape), Layout.create_dense(FLOAT64, boxes.shape)]
    launch = TensorLaunch(ops.PasteMasks(height=height, width=width), layouts, torch.contiguous_format)

    def run_paste(masks: Tensor, boxes: Tensor, *_: Any) -> Tensor:
        padded, scale = roi_heads.expand_masks(masks, padding)
        corners = roi_heads.expand_boxes(boxes, scale).long().double().contiguous()
        corners[:, 2:] += 1
        starts, ends = corners[:, :2].clamp(min=0), corners[:, 2:].minimum(corners.new_tensor([width, height]))
        require_supported(bool((starts < ends).all()), "a box that is flipped or outside the image")
        return launch(padded.contiguous(), corners)[0][:, None]

    return DispatchDecision(run_paste, launch)


_override = create_override(
    "paste_masks_in_image", _decide_paste, lambda _, masks, boxes, *args: _original(masks, boxes, args[:2], args[2])
)


@functools.wraps(_original)
def _paste_masks_in_image(masks: Any, boxes: Any, img_shape: Any, padding: Any = 1) -> Any:
    is_plain = are_eager_cpu_tensors([masks, boxes]) and not (masks.requires_grad and torch.is_grad_enabled())
    if not is_plain or [*map(type, (*img_shape, padding))] != [int] * 3:
        return _original(masks, boxes, img_shape, padding)
    return _override(None, masks, boxes, *img_shape, padding)


# TorchScript compiles the original instead.
_paste_masks_in_image.__prepare_scriptable__ = lambda: _original  # type: ignore[attr-defined]


def set_pasting(is_enabled: bool) -> None:
    """Replace the function, or restore it, unless other code has replaced it."""
    for module in roi_heads, transform:
        if module.paste_masks_in_image in (_original, _paste_masks_in_image):
            module.paste_masks_in_image = _paste_masks_in_image if is_enabled else _original
