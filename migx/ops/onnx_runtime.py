"""The operator that runs a subgraph of an ONNX model in ONNX Runtime."""

import base64
import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from migx.errors import (
    ArgumentError,
    DTypeError,
    FormatError,
    ProgramError,
    ShapeError,
    collapse_whitespace,
    format_value,
)
from migx.extras import import_extra
from migx.kernels.runtime.executor import stop_thread_pool
from migx.ops.attributes import attribute, sequence_of
from migx.ops.operation import Operation, Result, ResultShape
from migx.shape import OPAQUE, Shape

STOP_SPINNING_KEY = "session.force_spinning_stop"
DATA_DIRECTORY_KEY = "session.model_external_initializers_file_folder_path"


def _check_string(label: str, value: Any) -> str:
    if not isinstance(value, str):
        raise DTypeError(f"{label}: expected a string, got {format_value(value)}")
    return value


def _check_bytes(label: str, value: Any) -> bytes:
    try:
        return value if isinstance(value, bytes) else base64.b64decode(_check_string(label, value), validate=True)
    except ValueError as error:
        raise ArgumentError(f"{label}: expected bytes or a base64 string: {error}") from error


def import_onnxruntime() -> Any:
    """Import ONNX Runtime, with telemetry disabled unless ORT_DISABLE_TELEMETRY is already set."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    return import_extra("onnxruntime", "onnx")


def _create_session(model: bytes) -> Any:
    """Create a session whose threads stop spinning between runs, and that cannot read external data files."""
    options = import_onnxruntime().SessionOptions()
    options.add_session_config_entry(STOP_SPINNING_KEY, "1")
    options.add_session_config_entry(DATA_DIRECTORY_KEY, os.devnull)
    try:
        return import_onnxruntime().InferenceSession(model, options, ["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's exceptions have no more specific common base class
        raise FormatError(f"ONNX Runtime cannot load the model: {collapse_whitespace(error)}") from error


@dataclass(frozen=True, kw_only=True, repr=False)
class OnnxRuntime(Operation):
    """Runs a serialized ONNX `model` in ONNX Runtime. `migx.onnx.InferenceSession` creates these operators.

    `inputs` are the model's input names, in order. `results` describes each output by its dtype and rank, such as
    "float32 4", or as "opaque". `summary` describes the model's nodes in printed programs.
    """

    name: ClassVar[str] = "onnxruntime"
    is_deterministic: ClassVar[bool] = False  # a model may generate random numbers

    model: bytes = attribute(b"", _check_bytes)
    summary: str = attribute("", _check_string)
    inputs: tuple[str, ...] = attribute((), sequence_of(_check_string))
    results: tuple[str, ...] = attribute((), sequence_of(_check_string))

    @functools.cached_property
    def session(self) -> Any:
        return _create_session(self.model)

    def attach_session(self, session: Any, serialize_model: Callable[[], bytes]) -> Self:
        """Use an existing `session`. Only `reflect` calls `serialize_model`, because that copies the weights."""
        vars(self).update(session=session, _serialize_model=serialize_model)
        return self

    def reflect(self) -> dict[str, Any]:
        serialize_model = vars(self).get("_serialize_model")
        return super().reflect() | ({"model": serialize_model()} if serialize_model else {})

    def compute_shape(self, inputs: Sequence[Shape]) -> ResultShape:
        if len(inputs) != len(self.inputs) or not self.results:
            raise ShapeError(
                f"{self.name}: expected {len(self.inputs)} inputs and at least one result, got {len(inputs)} inputs"
            )
        return tuple(map(self._parse_result_shape, self.results))

    def _parse_result_shape(self, result: str) -> Shape:
        dtype, _, rank = result.partition(" ")
        if result != "opaque" and not (len(rank) == 1 and rank.isdecimal()):
            raise ArgumentError(
                f"{self.name}: results: expected a dtype and a rank, or 'opaque', got {format_value(result)}"
            )
        return Shape(dtype, [None] * int(rank)) if rank else OPAQUE

    def compute(self, shape: ResultShape, args: Sequence[Any]) -> Result:
        return self.run(args)

    def run(self, args: Sequence[Any]) -> Result:
        session = self.session
        stop_thread_pool()
        try:
            results = tuple(session.run(None, dict(zip(self.inputs, args, strict=True))))
        except Exception as error:
            raise ProgramError(f"{self.name}: {collapse_whitespace(error)}") from error
        if len(results) != len(self.results):
            raise ProgramError(f"{self.name}: expected {len(self.results)} results, got {len(results)}")
        return results

    def __repr__(self) -> str:
        return f"{self.name}[{self.summary!r}]"

    __str__ = __repr__
