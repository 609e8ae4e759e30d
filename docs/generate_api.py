"""Writes docs/api.md from the signatures and docstrings of migx's public names: python docs/generate_api.py"""

import importlib
import inspect
from pathlib import Path
from typing import Any

MODULE_NAMES = ("migx", "migx.torch", "migx.onnx", "migx.dask", "migx.ndimage", "migx.opencv", "migx.passes")
# The documented interface of the classes that also have internal methods.
METHOD_NAMES = {
    "Operation": ("reflect", "compute_shape", "compute", "run", "to_json", "from_json"),
    "Shape": ("of",),
    "Plan": ("tiles_used", "peak_scratch", "balance"),
    "Program": (
        "get_main_module",
        "get_compiled_module",
        "get_parameter_names",
        "get_parameter_shapes",
        "get_output_shapes",
        "compile",
        "run",
        "profile",
    ),
    "Module": (
        "add_parameter",
        "add_literal",
        "add_instruction",
        "insert_instruction",
        "replace_instruction",
        "substitute",
        "remove_instruction",
        "add_return",
        "results_of",
        "find",
    ),
    "InferenceSession": ("run", "program"),
}


def format_signature(value: Any) -> str:
    """Return the parameters of a function or a constructor, without annotations."""
    if not callable(value) or (inspect.isclass(value) and issubclass(value, Exception)):
        return ""
    parameters = inspect.signature(value).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters if p.name != "self"]))


def format_entry(name: str, value: Any) -> str:
    if not value.__doc__:
        raise ValueError(f"{name} has no docstring")
    return f"### {name}\n\n```text\n{name}{format_signature(value)}\n```\n\n{inspect.cleandoc(value.__doc__)}\n"


def generate_reference() -> str:
    sections = ["# API reference\n\nGenerated from the docstrings by `make docs`.\n"]
    for module_name in MODULE_NAMES:
        module = importlib.import_module(module_name)
        sections.append(f"## {module_name}\n")
        for name in sorted(module.__all__, key=str.lower):
            value = getattr(module, name)
            if isinstance(value, int):  # a flag
                continue
            sections.append(format_entry(f"{module_name}.{name}", value))
            for method_name in METHOD_NAMES.get(name, ()):
                sections.append(format_entry(f"{name}.{method_name}", getattr(value, method_name)))
    return "\n".join(sections)


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(generate_reference())
