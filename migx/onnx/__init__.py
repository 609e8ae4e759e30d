"""ONNX import, and inference sessions that share a model with ONNX Runtime. Requires the `onnx` extra."""

# ruff: noqa: E402
import importlib
from typing import Any

from migx.extras import import_extra

import_extra("onnx", "onnx")

from migx.onnx import backend, parsers
from migx.onnx.graph import parse_onnx
from migx.onnx.node import Node, parser

__all__ = ["InferenceSession", "Node", "backend", "parse_onnx", "parser", "parsers"]


def __getattr__(name: str) -> Any:
    if name == "InferenceSession":  # imported lazily: nothing else here requires ONNX Runtime
        return importlib.import_module("migx.onnx.session").InferenceSession
    raise AttributeError(f"module 'migx.onnx' has no attribute {name!r}")
