"""The additional ONNX Runtime sessions that partitioning needs, each with a copy of the user's options."""

import contextlib
import os
from collections.abc import Collection
from typing import Any

import onnx
from onnx import TensorProto, helper

from migx.errors import FormatError, collapse_whitespace
from migx.ops.onnx_runtime import DATA_DIRECTORY_KEY, STOP_SPINNING_KEY, import_onnxruntime

WEIGHTS_FILE_NAME = "migx-weights"

_FILE_WRITING_KEYS = ("ep.context_enable", "session.collect_node_memory_stats_to_file")
_NO_PREPACKING = {"session.disable_prepacking": "1"}
_FATAL_LOG_SEVERITY = 4


def _get_config_entry(options: Any, key: str) -> str | None:
    with contextlib.suppress(RuntimeError):
        return options.get_session_config_entry(key)
    return None


class SessionFactory:
    """Creates CPU sessions with the options of `session`."""

    def __init__(self, session: Any, disabled_optimizers: Any) -> None:
        self._session, self._disabled_optimizers = session, disabled_optimizers

    def writes_files(self) -> bool:
        """Return whether the options request a profile or another file that describes the whole model."""
        options = self._session.get_session_options()
        has_entry = any(_get_config_entry(options, key) not in (None, "", "0") for key in _FILE_WRITING_KEYS)
        return bool(has_entry or options.enable_profiling or options.optimized_model_filepath)

    def overrides_initializers(self, names: Collection[str]) -> bool:
        """Return whether the options replace any of the initializers `names`.

        `add_initializer` cannot be read back, so this runs a model that returns empty initializers of those names.
        """
        if not names:
            return False
        outputs = [helper.make_empty_tensor_value_info(name) for name in names]
        placeholders = [helper.make_tensor(name, TensorProto.BOOL, [0], []) for name in names]
        graph = helper.make_graph([], "probe", [], outputs, placeholders)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)
        try:
            session = self._create_session(model.SerializeToString(), {}, max_optimization_level="DISABLE_ALL")
            return any(value.size for value in session.run([], {}))
        except Exception:  # raised if the options use `add_external_initializers`
            return True

    def export_optimized_model(self, path_or_bytes: Any, directory: str) -> onnx.ModelProto:
        """Return the model after ONNX Runtime's basic optimizations. Its weights go to `directory`.

        This way only ONNX Runtime reads the user's files, and constants are folded before partitioning. Models saved
        at higher optimization levels do not always load.
        """
        path = os.path.join(directory, "model.onnx")
        config_entries = {"session.optimized_model_external_initializers_file_name": WEIGHTS_FILE_NAME} | _NO_PREPACKING
        config_entries["session.save_model_format"] = "ONNX"
        self._create_session(path_or_bytes, config_entries, max_optimization_level="ENABLE_BASIC", output_path=path)
        return onnx.load(path, load_external_data=False)

    def infer_value_types(self, model: onnx.ModelProto, directory: str) -> list[Any]:
        """Return a `NodeArg` for each output of each node, ignoring declared dimensions, which may be stale."""
        probe = onnx.ModelProto()
        probe.CopyFrom(model)
        declared = {value.name: value for value in (*probe.graph.value_info, *probe.graph.output)}
        for value in declared.values():
            for dimension in value.type.tensor_type.shape.dim:
                dimension.Clear()
        names = [name for node in probe.graph.node for name in node.output if name]
        outputs = {output.name for output in probe.graph.output}
        probe.graph.output.extend(
            declared.get(name) or helper.make_empty_tensor_value_info(name) for name in names if name not in outputs
        )
        config_entries = {DATA_DIRECTORY_KEY: directory} | _NO_PREPACKING
        session = self._create_session(probe.SerializeToString(), config_entries, max_optimization_level="DISABLE_ALL")
        return session.get_outputs()

    def create_subgraph_session(self, model: onnx.ModelProto, directory: str) -> Any:
        """Return a session for a subgraph of the exported model. By default its threads stop spinning after a run."""
        stop_spinning = _get_config_entry(self._session.get_session_options(), STOP_SPINNING_KEY)
        return self._create_session(
            model.SerializeToString(), {DATA_DIRECTORY_KEY: directory, STOP_SPINNING_KEY: stop_spinning or "1"}
        )

    def _create_session(
        self,
        model: Any,
        config_entries: dict[str, str],
        max_optimization_level: str | None = None,
        output_path: str = "",
    ) -> Any:
        """Return a new session. One with a `max_optimization_level` is only inspected, so its logging is disabled."""
        options = self._session._sess.session_options  # each access returns a copy, including options without a getter
        options.optimized_model_filepath, options.enable_profiling = output_path, False
        for key, value in config_entries.items():
            if _get_config_entry(options, key) != value:
                options.add_session_config_entry(key, value)
        if max_optimization_level is not None:
            max_level = getattr(import_onnxruntime().GraphOptimizationLevel, f"ORT_{max_optimization_level}")
            options.graph_optimization_level = min(options.graph_optimization_level, max_level, key=int)
            options.log_severity_level = _FATAL_LOG_SEVERITY
        keywords = {"disabled_optimizers": self._disabled_optimizers, "read_config_from_model": 0, "enable_fallback": 0}
        try:
            return import_onnxruntime().InferenceSession(model, options, ["CPUExecutionProvider"], **keywords)
        except Exception as error:  # ONNX Runtime's exceptions have no narrower base class
            raise FormatError(f"ONNX Runtime cannot load the model: {collapse_whitespace(error)}") from error
