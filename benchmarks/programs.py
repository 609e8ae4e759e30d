"""Compiled programs and whole ONNX models, beside ONNX Runtime and OpenVINO on the same graph."""

import argparse
import functools
import os
import re
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import migx
from benchmarks import graphs
from benchmarks.engines import Call, create_onnxruntime_session, create_openvino_request
from benchmarks.runner import EngineRunner, measure_median_seconds

GRAPHS = {
    "SPPF, 256x20x20": (graphs.build_sppf, 1, 256, 20, 20),
    "SPPF, 4 of 288x15x27": (graphs.build_sppf, 4, 288, 15, 27),
    "resize and argmax, 21x65x65 by 8": (graphs.build_segmentation, 21, 65, 65, 8),
    "resize and argmax, 150x96x128 by 4": (graphs.build_segmentation, 150, 96, 128, 4),
    "FPN top-down, 256x25x38 to 200x304": (graphs.build_top_down, 256, 25, 38),
    "FPN top-down, 128x13x17 to 104x136": (graphs.build_top_down, 128, 13, 17),
}
MODELS = [
    "fasterrcnn_mobilenet_v3_large_fpn",
    "fasterrcnn_mobilenet_v3_large_320_fpn",
    "maskrcnn_resnet50_fpn",
    "lraspp_mobilenet_v3_large",
    "squeezenet1_1",
    "deformable_detr",
]


def make_migx_call(path: str, feeds: dict[str, np.ndarray], threads: int) -> Call:
    return functools.partial(migx.onnx.InferenceSession(path).run, None, feeds)


def make_onnxruntime_call(path: str, feeds: dict[str, np.ndarray], threads: int) -> Call:
    return functools.partial(create_onnxruntime_session(path, threads).run, None, feeds)


def make_openvino_call(path: str, feeds: dict[str, np.ndarray], threads: int) -> Call:
    if Path(path).stem in MODELS:
        raise NotImplementedError
    return create_openvino_request(Path(path).read_bytes(), feeds, threads)


def prepare_call(engine: str, workload: tuple[str, dict[str, np.ndarray]], threads: int) -> tuple[Call, Any]:
    call = {"migx": make_migx_call, "onnxruntime": make_onnxruntime_call, "openvino": make_openvino_call}[engine](
        *workload, threads
    )
    first = np.asarray(call()[0]).ravel()
    return call, first[:: max(1, first.size // 20_000)].copy()


def results_agree(engine: str, peer_result: np.ndarray, migx_result: np.ndarray) -> bool:
    return (
        peer_result.shape == migx_result.shape
        and np.count_nonzero(np.abs(peer_result - migx_result) > 0.01) <= 0.001 * migx_result.size
    )


def create_workload(name: str, directory: str) -> tuple[str, dict[str, np.ndarray]]:
    path = f"{directory}/{name if name in MODELS else 'graph'}.onnx"
    if name in MODELS:
        from benchmarks.exports import export_model

        return path, export_model(name, path)
    build, *sizes = GRAPHS[name]
    model, feeds = build(*sizes)
    Path(path).write_bytes(model.SerializeToString())
    return path, feeds


def measure_overhead_microseconds(count: int = 200) -> float:
    """Return the time that a run adds to each instruction's kernel, from a chain of tiny instructions."""
    program, x = migx.Program(), np.ones((1, 1, 4, 4), np.float32)
    y = program.get_main_module().add_parameter("x", migx.Shape.of(x))
    for _ in range(count):
        y = migx.max_pool(y, 3, padding=1)
    arrays, launch = y.op.get_or_create_launch([x], migx.current_device())
    kernel = functools.partial(launch.run, arrays, (x.copy(),))
    return 1e6 * (
        measure_median_seconds(lambda: program.run({"x": x}), 0.5) / count - measure_median_seconds(kernel, 0.2)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for the graphs' and the models' names")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=4)
    args = parser.parse_args()
    print("| Graph | migx, ms | ONNX Runtime | OpenVINO | Speed-up |\n|---|--:|--:|--:|--:|")
    with EngineRunner(["migx", "onnxruntime", "openvino"], prepare_call, args.threads) as engines:
        for name in filter(re.compile(args.only).search, [*GRAPHS, *MODELS]):
            with tempfile.TemporaryDirectory() as directory:
                times = engines.measure_milliseconds(
                    create_workload(name, directory), results_agree, args.rounds, 0.7 if name in MODELS else 0.15
                )
            columns = [f"{times[engine]:.3g}" if engine in times else "" for engine in engines.names]
            migx_time = times.pop("migx")
            print(f"| {name} | {' | '.join(columns)} | {min(times.values()) / migx_time:.2f}x |", flush=True)
    print(f"\nA run adds {measure_overhead_microseconds():.1f} microseconds to each instruction's kernel.")


if __name__ == "__main__":
    main()
