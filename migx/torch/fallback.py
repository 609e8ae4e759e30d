"""Conditions under which a call falls back to PyTorch's kernel."""

from collections.abc import Collection, Sequence

import torch

from migx.device.launch import Launch
from migx.errors import Error
from migx.torch.tensor_launch import TensorLayout

FLOAT_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
FULL_PRECISION_DTYPES = FLOAT_DTYPES[:2]

# A reason gives the cause, then the remedy if there is one.
EMPTY = "it is empty"
INVALID = "PyTorch rejects it"

declines_slower_calls = True  # tests clear it, to compare small calls of every kind


class UnsupportedCall(Exception):
    """The call must fall back to PyTorch. The argument is the reason that `report` shows."""


def get_fallback_reason(error: UnsupportedCall | Error) -> str:
    """Return the reason for `report`. PyTorch then computes the call, or raises its own error."""
    return error.args[0] if isinstance(error, UnsupportedCall) else f"migx rejects it: {error}"


def require_supported(condition: object, reason: str) -> None:
    """Raise `UnsupportedCall(reason)` unless `condition` is true."""
    if not condition:
        raise UnsupportedCall(reason)


def require_dtype(dtype: torch.dtype, dtypes: Collection[torch.dtype]) -> None:
    if dtype not in dtypes:
        names = [str(item).removeprefix("torch.") for item in (dtype, *dtypes)]
        raise UnsupportedCall(f"the dtype is {names[0]}; convert to {' or '.join(names[1:])}")


def require_faster(condition: object, cause: str) -> None:
    """Fall back unless `condition` holds. Small calls are taken, as falling back costs more than running them."""
    if not condition and declines_slower_calls:
        raise UnsupportedCall(f"PyTorch is faster for {cause}")


def require_batch(x: TensorLayout, rank: int, dtypes: Collection[torch.dtype]) -> None:
    """Require a non-empty batch with `rank` spatial axes."""
    if not x.element_count:
        raise UnsupportedCall(EMPTY)
    if len(x.shape) != rank + 2:
        raise UnsupportedCall(INVALID)
    require_dtype(x.dtype, dtypes)


def run_finite(launch: Launch, *tensors: torch.Tensor) -> None:
    """Run a point sampler on its inputs and results, and raise `UnsupportedCall` if it read a NaN or an infinity."""
    if launch.run_on_pointers([*map(torch.Tensor.data_ptr, tensors)]):
        raise UnsupportedCall("a NaN or an infinity")


def expand_to_rank(values: int | Sequence[int], rank: int) -> tuple[int, ...]:
    """Return `values` as a tuple, repeating a single value `rank` times."""
    values = (values,) if isinstance(values, int) else tuple(values)
    return values * rank if len(values) == 1 else values
