"""For each engine, a function that creates the call for a workload. It raises if the engine lacks the operator."""

import sys
from functools import partial
from typing import Any

import numpy as np

from benchmarks.copy_baseline import make_copy_call
from benchmarks.runner import Call
from benchmarks.workloads import Case, Data, get_resize_options, make_random_array


def make_migx_call(case: Case, data: Data, threads: int) -> Call:
    import migx

    op, x = case["op"], data.get("x")
    if op == "nms":
        return partial(migx.nms, data["rois"], data["scores"], case["iou"])
    if op == "roi_align":
        boxes, sampling = (data["rois"], data["batch"]), (case["spatial_scale"], case["sampling_ratio"])
        options = {"aligned": True, "mode": case.get("mode", "avg")}
        forward = partial(migx.roi_align, x, *boxes, tuple(case["output_size"]), *sampling, **options)
        if case.get("grad"):
            return partial(
                migx.roi_align_grad, make_random_array(forward().shape, case), *boxes, x, *sampling, **options
            )
        return forward
    name = {"avg_pool": "average_pool", "resize": "interpolate"}.get(op, op)
    if "adaptive" in case:
        return partial(getattr(migx, f"adaptive_{name}"), x, case["adaptive"])
    if op == "resize":
        options = {"size": (*case["shape"][:2], *case["size"]), **get_resize_options(case)}
    else:
        names = {"kernel": "kernel_size", "stride": "stride", "pad": "padding", "dilation": "dilation", "p": "p"}
        options = {names[key]: case[key] for key in names if key in case}
    if case.get("indices"):
        return partial(migx.max_pool, x, **options, return_indices=True)
    forward = partial(getattr(migx, name), x, **options)
    if op == "max_pool" and case.get("grad") is True:  # from the indices of the forward pass, as PyTorch's is
        options["indices"] = forward(return_indices=True)[1]
    if case.get("grad"):
        return partial(getattr(migx, f"{name}_grad"), make_random_array(forward().shape, case), x, **options)
    return forward


def make_torch_call(case: Case, data: Data, threads: int) -> Call:
    import torch

    torch.set_num_threads(threads)
    tensors = {name: torch.from_numpy(array) for name, array in data.items()}
    if not case.get("grad"):
        return _make_torch_forward(case, tensors)
    x = tensors["x"].requires_grad_()
    y = _make_torch_forward(case, tensors)()
    dy = torch.from_numpy(make_random_array(tuple(y.shape), case))
    if case["grad"] == "with search":  # from dy and x alone, as migx is asked
        return lambda: _make_torch_forward(case, tensors)().grad_fn(dy)
    return partial(y.grad_fn, dy) if case["op"] != "roi_align" else lambda: torch.autograd.grad(y, x, dy, True)[0]


def _make_torch_forward(case: Case, tensors: dict[str, Any]) -> Call:
    import torch
    import torch.nn.functional as F
    import torchvision

    op, x, rank = case["op"], tensors.get("x"), len(case["shape"]) - 2
    if op == "nms":
        return partial(torchvision.ops.nms, tensors["rois"], tensors["scores"], case["iou"])
    if op == "roi_align":
        if case.get("mode") == "max":
            raise NotImplementedError
        rois = torch.hstack([tensors["batch"][:, None], tensors["rois"]])
        sampling = case["output_size"], case["spatial_scale"], case["sampling_ratio"]
        return partial(torchvision.ops.roi_align, x.contiguous(), rois, *sampling, True)
    if op == "resize":
        mode = {"nearest": "nearest", "linear": ["linear", "bilinear", "trilinear"][rank - 1], "cubic": "bicubic"}
        options = {key: case[key] for key in ("align_corners", "antialias") if key in case}
        return partial(F.interpolate, x, case["size"], mode=mode[case["mode"]], **options)
    if "adaptive" in case:
        return partial(getattr(F, f"adaptive_{op}{rank}d"), x, case["adaptive"])
    pool, window = getattr(F, f"{op}{rank}d"), (case["kernel"], case["stride"], case["pad"])
    if op == "lp_pool":
        return partial(pool, x, case["p"], *(window[:2] if rank > 1 else (window[0][0], window[1][0])))
    if op == "avg_pool":
        return partial(pool, x, *window, count_include_pad=False)
    if case.get("indices"):
        return lambda: pool(x, *window, return_indices=True)[1]
    return partial(pool, x, *window, case.get("dilation", 1))


def _build_onnx_model(case: Case, data: Data) -> tuple[bytes, Data]:
    from onnx import helper, numpy_helper

    op, constants, outputs = case["op"], {}, ["y", "indices"] if case.get("indices") else ["y"]
    if set(case.get("adaptive", ())) == {1}:
        case = {key: case[key] for key in case if key != "adaptive"} | {"kernel": case["shape"][2:]}
    if case.get("grad") or "adaptive" in case:
        raise NotImplementedError
    if op == "nms":
        feeds = {"rois": data["rois"][None], "scores": data["scores"][None, None]}
        constants = {"max_output": np.array([case["rois"]]), "iou": np.float32([case["iou"]])}
        node = helper.make_node("NonMaxSuppression", [*feeds, *constants], outputs)
    else:
        feeds = {"x": np.ascontiguousarray(data["x"])}  # the conversion to their layout is not timed
    if op == "roi_align":
        feeds |= {"rois": data["rois"], "batch": data["batch"]}
        options = {key: case[key] for key in ("mode", "sampling_ratio", "spatial_scale") if key in case}
        height, width = case["output_size"]
        node = helper.make_node("RoiAlign", list(feeds), outputs, output_height=height, output_width=width, **options)
    elif op == "resize":
        constants = {"sizes": np.array(case["shape"][:2] + case["size"])}
        node = helper.make_node("Resize", ["x", "", "", "sizes"], outputs, **get_resize_options(case))
    elif op in ("avg_pool", "max_pool") and case["kernel"] == case["shape"][2:] and len(outputs) == 1:
        node = helper.make_node("GlobalAveragePool" if op == "avg_pool" else "GlobalMaxPool", ["x"], outputs)
    elif op != "nms":
        op_type = {"max_pool": "MaxPool", "avg_pool": "AveragePool", "lp_pool": "LpPool"}[op]
        window = {"kernel_shape": case["kernel"], "strides": case["stride"], "pads": case["pad"] * 2}
        node = helper.make_node(op_type, ["x"], outputs, dilations=case.get("dilation"), p=case.get("p"), **window)
    graph = helper.make_graph(
        [node],
        "case",
        [helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape) for n, a in feeds.items()],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    # From opset 19 on, ONNX Runtime averages with a much slower kernel.
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)
    return model.SerializeToString(), feeds


def create_onnxruntime_session(model: bytes | str, threads: int) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def make_onnxruntime_call(case: Case, data: Data, threads: int) -> Call:
    model, feeds = _build_onnx_model(case, data)
    session = create_onnxruntime_session(model, threads)
    return lambda: session.run(None, feeds)[-1]


def create_openvino_request(model: bytes, feeds: Data, threads: int) -> Call:
    sys.modules["openvino_telemetry"] = None  # keeps its usage reporting from starting
    import openvino

    core = openvino.Core()
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
    request = core.compile_model(core.read_model(model), "CPU", settings).create_infer_request()
    return partial(request.infer, feeds, share_inputs=True, share_outputs=True)


def make_openvino_call(case: Case, data: Data, threads: int) -> Call:
    if case.get("mode") == "cubic" and len(case["size"]) == 3:  # it takes minutes
        raise NotImplementedError
    request = create_openvino_request(*_build_onnx_model(case, data), threads)
    return lambda: request()[int(case.get("indices", 0))]


def make_opencv_call(case: Case, data: Data, threads: int) -> Call:
    import cv2

    cv2.setNumThreads(threads)
    if len(case["size"]) != 2 or case["shape"][0] != 1 or case.get("antialias") or case.get("grad"):
        raise NotImplementedError
    flag = {"nearest": cv2.INTER_NEAREST, "linear": cv2.INTER_LINEAR, "cubic": cv2.INTER_CUBIC}[case["mode"]]
    size, x = case["size"][::-1], data["x"][0]
    if case.get("layout") == "nhwc":
        image = np.moveaxis(x, 0, -1)
        return lambda: cv2.resize(image, size, interpolation=flag).transpose(2, 0, 1)[None]
    out = np.empty((1, len(x), *case["size"]), x.dtype)

    def run() -> np.ndarray:
        for plane, output_plane in zip(x, out[0], strict=True):
            cv2.resize(plane, size, dst=output_plane, interpolation=flag)
        return out

    return run


def make_scipy_call(case: Case, data: Data, threads: int) -> Call:
    """Its cubic is a spline, another filter of the same support; the costlier prefilter is left out."""
    from scipy import ndimage

    if case["mode"] != "cubic" or len(case["size"]) != 3:
        raise NotImplementedError
    factors = np.divide(case["size"], case["shape"][2:])
    return lambda: ndimage.zoom(data["x"][0, 0], factors, order=3, prefilter=False, mode="nearest")[None, None]


def make_baseline_call(case: Case, data: Data, threads: int) -> Call:
    """Return the lower bound: a copy that reads the required input and writes the size of the result."""
    if case["op"] == "nms":
        raise NotImplementedError
    x, forward = data["x"], make_migx_call(case | {"grad": False, "indices": False}, data, threads)()
    read_bytes, write_bytes = x.nbytes, forward.nbytes + case.get("indices", 0) * forward.size * 8
    if case["op"] == "roi_align":
        pixel_count = np.prod((data["rois"][:, 2:] - data["rois"][:, :2]) * case["spatial_scale"], axis=1).sum()
        read_bytes = min(read_bytes, int(pixel_count) * x.shape[1] * x.itemsize)
    if case.get("grad"):
        argmax_bytes = x.nbytes if case["grad"] == "with search" else forward.size * 8 * (case["op"] == "max_pool")
        read_bytes, write_bytes = forward.nbytes + argmax_bytes, x.nbytes
    return make_copy_call(read_bytes, write_bytes)


ENGINES = {
    "migx": make_migx_call,
    "torch": make_torch_call,
    "onnxruntime": make_onnxruntime_call,
    "openvino": make_openvino_call,
    "opencv": make_opencv_call,
    "scipy": make_scipy_call,
    "copy": make_baseline_call,
}
