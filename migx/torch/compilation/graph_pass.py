"""Inductor's pass that replaces pooling, resizing and `grid_sample` while migx is enabled."""

from typing import Any

import torch
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, ImportSource
from torch._guards import TracingContext
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass, get_custom_graph_passes, get_hash_for_files
from torch._subclasses import FakeTensor
from torch.fx.experimental.symbolic_shapes import optimization_hint

from migx.torch.compilation import opaque_ops, replacements
from migx.torch.overrides import enable_tokens
from migx.torch.tensor_launch import find_dense_format

# Of the input or the result. Below it, Inductor's fused loop takes less time than a call through Python.
MIN_ELEMENT_COUNT = 1 << 15


class SamplingPass(CustomGraphPass):
    """Runs on Dynamo's graph, since some of these functions are decomposed as soon as autograd traces them."""

    @property
    def is_enabled(self) -> bool:
        return bool(enable_tokens)

    def uuid(self) -> Any:
        """Return the pass's part of the keys of Inductor's caches, and make Dynamo's cache depend on the same state.

        The guard is installed here because a hit in those caches skips the pass itself.
        """
        if TracingContext.try_get():
            package, *attributes = f"{__name__}.sampling_pass.is_enabled".split(".")
            source: Any = ImportSource(package)
            for attribute in attributes:
                source = AttrSource(source, attribute)
            install_guard(source.make_guard(GuardBuilder.CONSTANT_MATCH))
        return self.is_enabled, get_hash_for_files((__file__, opaque_ops.__file__, replacements.__file__))

    def __call__(self, graph: torch.fx.Graph) -> None:
        # The opaque operators have no forward-mode derivatives.
        if not self.is_enabled or graph.find_nodes(op="call_function", target=torch._C._enter_dual_level):
            return
        for target, replacement in replacements.REPLACEMENTS.items():
            for node in filter(_is_replaceable, graph.find_nodes(op="call_function", target=target)):
                with graph.inserting_before(node):
                    new_node = graph.call_function(replacement, node.args, node.kwargs)
                    # Later views were traced with the original's strides. Where the two agree, this adds no copy.
                    memory_format = find_dense_format(_get_example_result(node))
                    new_node = graph.call_function(_ensure_memory_format, (new_node, memory_format))
                node.replace_all_uses_with(new_node, propagate_meta=True)
                graph.erase_node(node)


def _ensure_memory_format(result: Any, memory_format: torch.memory_format) -> Any:
    if isinstance(result, tuple):
        return tuple(tensor.contiguous(memory_format=memory_format) for tensor in result)
    return result.contiguous(memory_format=memory_format)


def _get_example_result(node: torch.fx.Node) -> Any:
    result = node.meta.get("example_value")
    return result[0] if isinstance(result, tuple) else result


def _is_replaceable(node: torch.fx.Node) -> bool:
    """Require plain CPU tensors, which no transform wraps and autocast does not convert, of a sufficient size."""
    values = [item.meta.get("example_value") for item in node.all_input_nodes]
    tensors = [_get_example_result(node), *(value for value in values if isinstance(value, torch.Tensor))]
    return (
        all(type(tensor) is FakeTensor and tensor.is_cpu and tensor.dtype == tensors[0].dtype for tensor in tensors)
        and any(optimization_hint(tensor.numel()) >= MIN_ELEMENT_COUNT for tensor in tensors)
        and find_dense_format(tensors[0]) is not None
    )


sampling_pass = SamplingPass()


def install_pass() -> None:
    """Make the pass the default of every thread, and add it to any that this thread has set."""
    passes = get_custom_graph_passes(config.pre_grad_custom_pass)
    config._config["pre_grad_custom_pass"].default = sampling_pass  # type: ignore[attr-defined]
    if passes and not any(isinstance(item, SamplingPass) for item in passes):
        config.pre_grad_custom_pass = [*passes, sampling_pass]
