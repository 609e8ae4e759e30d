"""The protocol and the registry of compilation targets."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, runtime_checkable

from migx.device import Device
from migx.errors import ArgumentError, DTypeError, format_choice_error, format_value
from migx.ir.module import Module
from migx.ops.operation import Operation, Result

Kernel = Callable[[Sequence[Any]], Result]
Pass = Callable[[Module], None]


@runtime_checkable
class Target(Protocol):
    """A backend that programs compile for: a default device, compiler passes and a kernel for each operator."""

    @property
    def device(self) -> Device | None:
        """The device of unplaced instructions, or None to use the current device of each run."""

    @property
    def passes(self) -> Sequence[Pass]:
        """The passes that compilation applies to a copy of the main module, in order."""

    def kernel(self, op: Operation) -> Kernel:
        """Return a function that computes the result of `op` from a sequence of its inputs."""


_target_factories: dict[str, Callable[[Device | None], Target]] = {}


def register_target(name: str, factory: Callable[[Device | None], Target]) -> None:
    """Register a target under `name` for `get_target` and `Program.compile`. `factory(device)` creates it."""
    _target_factories[name] = factory


def get_target(name: str, device: Device | None = None) -> Target:
    """Return the target `name`: "cpu" (the optimized kernels), "gpu", "ref" (the NumPy reference) or a registered one.

    `device` runs the unplaced instructions. If it is None, they run on the current device of each run.
    """
    if not isinstance(name, str) or name not in _target_factories:
        raise ArgumentError(format_choice_error("target", name, _target_factories))
    if not isinstance(device, Device | None):
        raise DTypeError(f"get_target: device: expected a Device, got {format_value(device)}")
    return _target_factories[name](device)
