"""One module per family of ONNX operators. Importing a module registers its parsers."""

from migx.onnx.parsers import elementwise, nms, pooling, resize, roialign, sampling, shapes

__all__ = ["elementwise", "nms", "pooling", "resize", "roialign", "sampling", "shapes"]
