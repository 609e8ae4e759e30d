"""ONNX Runtime's session, with migx's kernels for the nodes that they speed up."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from migx.device import Device
from migx.errors import Error
from migx.ir import Program, get_target
from migx.onnx.equivalence import GeometryMismatchError, check_equivalence
from migx.onnx.hybrid import build_partitioned_program, build_unpartitioned_program
from migx.onnx.runtime_sessions import SessionFactory
from migx.onnx.source import ModelSource
from migx.ops.onnx_runtime import import_onnxruntime
from migx.shape import OPAQUE

MAX_FALLBACK_KEYS = 1024
MAX_KEYED_ELEMENTS = 8  # an input this small may hold sizes or scales, so its values are part of the feed key


class InferenceSession(import_onnxruntime().InferenceSession):  # type: ignore[misc]
    """`onnxruntime.InferenceSession`, in which `run` uses migx for the nodes that it speeds up.

    It takes the same arguments, and `path_or_bytes` may also be a `ModelProto`. The base class loads the model and
    provides every other method. Calls whose results migx cannot match fall back to it, so errors are ONNX Runtime's.
    """

    def __init__(
        self,
        path_or_bytes: Any,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Any] | None = None,
        **kwargs: Any,
    ) -> None:
        self._source = ModelSource(path_or_bytes)
        self._partitioned_program: Program | None = None
        super().__init__(self._source.path_or_bytes, sess_options, providers, provider_options, **kwargs)
        self._output_indices = {output.name: index for index, output in enumerate(self.get_outputs())}
        self._has_options = sess_options is not None
        self._excluded_optimizers = kwargs.get("disabled_optimizers")
        self._fallback_keys: set[Hashable] = set()  # keys of the feeds that raised GeometryMismatchError
        self._partition_model()

    def _partition_model(self) -> None:
        factory = SessionFactory(self, self._excluded_optimizers)
        self._overrides_weights = self._has_options and factory.overrides_initializers(self._source.constant_names)
        if not self._source.may_offload or not self._runs_on_cpu() or self._overrides_weights or factory.writes_files():
            return
        if (program := build_partitioned_program(self._source.path_or_bytes, factory)) is not None:
            thread_count = self.get_session_options().intra_op_num_threads
            program.compile(get_target("cpu", Device(threads=thread_count) if thread_count > 0 else None))
            self._parameter_shapes, self._partitioned_program = program.get_parameter_shapes(), program

    @functools.cached_property
    def program(self) -> Program:
        """The `Program` that `run` executes, to print, profile or save. ONNX Runtime subgraphs are instructions."""
        return self._partitioned_program or build_unpartitioned_program(self._source, super(), self._overrides_weights)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> Sequence[Any]:
        """Run the model on `input_feed`, and return the outputs in `output_names`, or all if it is None or empty.

        ONNX Runtime runs the whole model if `run_options` is passed, if `input_feed` overrides an initializer, or if a
        feed is not a NumPy array of the input's dtype.
        """
        if (
            self._partitioned_program is None
            or run_options is not None
            or not self._is_supported(output_names, input_feed)
        ):
            return super().run(output_names, input_feed, run_options)
        if self._fallback_keys and _make_feed_key(input_feed) in self._fallback_keys:
            return super().run(output_names, input_feed)
        feeds = {name: np.asarray(x, order="C") if type(x) is np.ndarray else x for name, x in input_feed.items()}
        try:
            results = self._partitioned_program.run(feeds, watch=check_equivalence)
        except GeometryMismatchError:
            if len(self._fallback_keys) == MAX_FALLBACK_KEYS:
                self._fallback_keys.clear()
            self._fallback_keys.add(_make_feed_key(input_feed))
        except Error:
            pass  # fall back outside this handler, so that ONNX Runtime's error is not chained to migx's
        else:
            return [results[self._output_indices[name]] for name in output_names] if output_names else results
        return super().run(output_names, input_feed)

    def set_providers(self, providers: Sequence[Any] | None = None, provider_options: Any = None) -> None:
        """Recreate the session for `providers`. ONNX Runtime reads the model and the options again."""
        super().set_providers(providers, provider_options)
        self._partitioned_program = None
        self.__dict__.pop("program", None)
        if not self._source.has_changed():
            self._partition_model()

    def _runs_on_cpu(self) -> bool:
        """Return whether the CPU provider has priority, ignoring Azure's, which runs only its own operators."""
        providers = [provider for provider in self.get_providers() if provider != "AzureExecutionProvider"]
        return providers[0] == "CPUExecutionProvider"

    def _is_supported(self, output_names: Any, input_feed: Any) -> bool:
        """Return whether the output names are valid and no feed needs conversion.

        A program would convert inputs that ONNX Runtime rejects.
        """
        if not isinstance(input_feed, dict) or input_feed.keys() != self._parameter_shapes.keys():
            return False
        if output_names is not None and not (
            isinstance(output_names, list | tuple)
            and all(isinstance(name, str) and name in self._output_indices for name in output_names)
        ):
            return False
        return all(
            shape is OPAQUE or (type(value := input_feed[name]) is np.ndarray and value.dtype == shape.dtype)
            for name, shape in self._parameter_shapes.items()
        )


def _make_feed_key(input_feed: Mapping[str, Any]) -> Hashable:
    arrays = {name: value for name, value in input_feed.items() if type(value) is np.ndarray}
    return frozenset((name, x.shape, x.size <= MAX_KEYED_ELEMENTS and x.tobytes()) for name, x in arrays.items())
