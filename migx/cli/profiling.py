"""`migx perf`: the time of each instruction and, for an ONNX model, that of ONNX Runtime alone."""

import argparse
import importlib.util
import json
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

from migx.cli.commands import index_instructions, load_and_compile
from migx.cli.inputs import is_onnx_file
from migx.dtypes import Array
from migx.errors import collapse_whitespace
from migx.ir.program import WARMUP_RUN_COUNT
from migx.ops.onnx_runtime import import_onnxruntime


def _measure_median_ms(call: Callable[[], Any], run_count: int) -> float:
    durations = []
    for _ in range(WARMUP_RUN_COUNT + run_count):
        start_time = time.perf_counter()
        call()
        durations.append(time.perf_counter() - start_time)
    return 1e3 * statistics.median(durations[WARMUP_RUN_COUNT:])


def _measure_onnxruntime(path: str, feeds: Mapping[str, Array], thread_count: int, run_count: int) -> float | str:
    """Return the median milliseconds of ONNX Runtime alone, or the reason why it cannot run the model."""
    if importlib.util.find_spec("onnxruntime") is None:
        return "it is not installed"
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = thread_count, 4
    try:
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        return _measure_median_ms(lambda: session.run(None, feeds), run_count)
    except Exception as error:  # ONNX Runtime's errors have no more specific base class
        return repr(collapse_whitespace(error))


def profile_program(options: argparse.Namespace) -> None:
    """Print the median time of each instruction (`migx perf`)."""
    loaded, feeds, device = load_and_compile(options)
    times = loaded.program.profile(feeds, options.runs)
    indices = index_instructions(times)
    rows: list[dict[str, Any]] = [
        {"instruction": indices[item], "name": item.name, "operator": str(item.op), "ms": 1e3 * seconds}
        for item, seconds in times.items()
    ]
    total_ms = sum(row["ms"] for row in rows)
    summary = {"instructions": rows, "total_ms": total_ms, "runs": options.runs}
    lines = [
        f"{row['ms']:10.4f} ms {row['ms'] / total_ms:6.1%}  %{row['instruction']} = {row['operator']}"
        for row in rows
        if row["name"] != "get_tuple_elem"
    ]
    lines.append(f"{total_ms:10.4f} ms in total; medians of {options.runs} runs")
    if is_onnx_file(options.file):  # last, since its threads spin after a run
        summary["run_ms"] = run_ms = _measure_median_ms(lambda: loaded.program.run(feeds), options.runs)
        lines.append(f"{run_ms:10.4f} ms for a whole run with migx")
        peer_ms = _measure_onnxruntime(options.file, feeds, device.threads, options.runs)
        if isinstance(peer_ms, str):
            lines.append(f"ONNX Runtime was not timed: {peer_ms}")
        else:
            summary["onnxruntime_ms"] = peer_ms
            lines.append(f"{peer_ms:10.4f} ms with ONNX Runtime alone: {peer_ms / run_ms:.2f} times as long")
    print(json.dumps(summary, indent=2) if options.json else "\n".join(lines))
