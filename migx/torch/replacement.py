"""`replace_modules`: finds the modules of a model that migx implements, verifies them and replaces them."""

import copy
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torchvision import ops

from migx.errors import DTypeError, format_value
from migx.torch.attention_modules import is_original_attention, replace_attention, run_attention_probe
from migx.torch.pooler import MultiScaleRoIAlign

PROBE_TOLERANCE = 1e-4  # for float32 results of about 1


def replace_modules(model: nn.Module) -> list[str]:
    """Make the supported modules of `model` run migx, in place, and return their names. It does not require `enable()`.

    Those are the deformable attention of `transformers` models, and torchvision's `MultiScaleRoIAlign`. They keep their
    parameters, hooks and `state_dict` keys, and run their original code on other devices than the CPU. A module whose
    result on a small input differs from migx's is left unchanged, with a warning.
    """
    if not isinstance(model, nn.Module):
        raise DTypeError(f"replace_modules: model: expected a torch.nn.Module, got {format_value(type(model))}")
    replaced_names = []
    for name, module in model.named_modules():
        if type(module) is ops.MultiScaleRoIAlign:
            run_probe, replace = _run_pooler_probe, _replace_pooler
        elif is_original_attention(module):
            run_probe, replace = run_attention_probe, replace_attention
        else:
            continue
        if reason := _find_mismatch(module, run_probe):
            warnings.warn(f"replace_modules: {name!r} ({type(module).__name__}) is unchanged: {reason}", stacklevel=2)
        else:
            replace(module)
            replaced_names.append(name)
    return replaced_names


def _find_mismatch(module: nn.Module, run_probe: Callable[[Any], tuple[Tensor, Tensor]]) -> str | None:
    """Return why `module` cannot be replaced, or None if it can."""
    if "forward" in vars(module):
        return "the instance overrides forward"
    try:
        with torch.device("cpu"), torch.no_grad(), torch.autocast("cpu", enabled=False):
            actual, expected = run_probe(module)
            if actual.shape == expected.shape and torch.allclose(actual, expected, PROBE_TOLERANCE, PROBE_TOLERANCE):
                return None
    except Exception as error:  # the original is another library's code, of any version
        return f"comparing it with migx raised {error!r}"
    return "its result on a small input differs from migx's"


def _run_pooler_probe(module: Any) -> tuple[Tensor, Tensor]:
    """Return migx's result and torchvision's, from copies of `module`, since a first call stores the levels' scales."""
    generator, side = torch.Generator().manual_seed(0), 512
    levels = {
        name: torch.rand(1, 2, *[max(1, side // 4 >> index)] * 2, generator=generator, dtype=torch.float32)
        for index, name in enumerate(module.featmap_names)
    }
    boxes = torch.tensor([[3, 5, 40, 70], [90, 20, 250, 200], [-9, 30, 500, 530]], dtype=torch.float32)
    original = copy.copy(module)
    original.scales = original.map_levels = None
    _replace_pooler(replacement := copy.copy(original))
    return replacement.forward(levels, [boxes], [(side, side)]), original.forward(levels, [boxes], [(side, side)])


def _replace_pooler(module: Any) -> None:
    module.__class__ = MultiScaleRoIAlign
