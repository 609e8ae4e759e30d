"""The conventions of other libraries: presets that reproduce them, and errors that translate their names."""

from collections.abc import Mapping
from typing import Any

from migx.errors import ArgumentError, DTypeError
from migx.ops.attributes import choice, flag, optional

DEFAULTS = {
    "nearest_mode": "round_prefer_floor",
    "coordinate_transformation_mode": "half_pixel",
    "antialias": False,
    "cubic_coeff_a": -0.75,
    "exclude_outside": False,
}
ANTIALIASED = {"antialias": True, "cubic_coeff_a": -0.5, "exclude_outside": True}
# For each library and mode, the attributes that differ from the defaults.
PRESETS: dict[str, dict[str, dict[str, Any]]] = {
    "pillow": {
        "nearest": {"nearest_mode": "round_prefer_ceil", "coordinate_transformation_mode": "half_pixel_accumulated"},
        "area": {"mode": "box", "exclude_outside": True},
        **dict.fromkeys(("linear", "cubic", "lanczos"), ANTIALIASED),
    },
    "pytorch": {
        "nearest": {"nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric_float32"},
        "area": {"mode": "adaptive_average"},
        "lanczos": ANTIALIASED,
    },
    "opencv": {
        "nearest": {"nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric_float64"},
        "lanczos": {"mode": "lanczos4"},
    },
}
MODE_SPELLINGS = {
    **dict.fromkeys(("bilinear", "trilinear", "triangle", "inter_linear"), 'mode="linear"'),
    **dict.fromkeys(("bicubic", "tricubic", "inter_cubic"), 'mode="cubic"'),
    **{mode: f'mode="{mode}"' for mode in ("nearest", "lanczos")},  # as enum members, or in capitals
    **dict.fromkeys(("lanczos3", "antialias"), 'mode="lanczos"'),
    **dict.fromkeys(("nearest-exact", "nearest_exact"), 'mode="nearest", nearest_mode="round_prefer_ceil"'),
    "inter_nearest": 'mode="nearest", preset="opencv"',
    "inter_area": 'mode="area"',
    "inter_lanczos4": 'mode="lanczos", preset="opencv"',
}
BORDER_SPELLINGS = {
    **dict.fromkeys(("zeros", "grid-constant"), "constant"),
    **dict.fromkeys(("nearest", "edge", "border", "clamp"), "replicate"),
    **dict.fromkeys(("symmetric", "grid-mirror"), "reflect"),
    **dict.fromkeys(("reflect101", "reflect_101"), "mirror"),
    **dict.fromkeys(("circular", "grid-wrap"), "wrap"),
}
OPTION_SPELLINGS = {
    "align_corners": 'coordinate_transformation_mode="align_corners" for True, and omit it for False',
    "recompute_scale_factor": "size= for True, and scale_factor= for False",
    "dsize": "size=(height, width)",
    "dst": "out=",
    **dict.fromkeys(("output_shape", "output_size", "sizes"), "size="),
    **dict.fromkeys(("fx", "fy", "zoom", "scale", "scales"), "scale_factor="),
    **dict.fromkeys(("interpolation", "resample", "order", "method"), 'mode=, such as "linear" or "cubic"'),
    **dict.fromkeys(("anti_aliasing", "antialiasing"), "antialias="),
}

_check_preset = optional(choice(*PRESETS))


def check_mode(name: str, mode: Any, has_presets: bool = True) -> None:
    """Raise an error that gives migx's spelling if `mode` is another library's string or enum member."""
    foreign_name = getattr(mode, "name", mode)
    spelling = MODE_SPELLINGS.get(foreign_name.lower()) if isinstance(foreign_name, str) else None
    if spelling and spelling != f'mode="{foreign_name}"':
        advice = spelling if has_presets else spelling.partition(",")[0]
        raise ArgumentError(f"{name}: mode: {foreign_name!r} is another library's name; use {advice}")


def check_border_mode(name: str, mode: Any) -> None:
    if isinstance(mode, str) and (spelling := BORDER_SPELLINGS.get(mode)):
        raise ArgumentError(f'{name}: border_mode: {mode!r} is another library\'s name; use border_mode="{spelling}"')


def reject_options(name: str, options: Mapping[str, Any]) -> None:
    """Raise an error for the first of the unknown keyword `options`, with migx's spelling if it has one."""
    option = next(iter(options))
    advice = f"; use {OPTION_SPELLINGS[option]}" if option in OPTION_SPELLINGS else ""
    raise DTypeError(f"{name}() got an unexpected keyword argument {option!r}{advice}")


def apply_preset(name: str, preset: Any, attributes: dict[str, Any]) -> dict[str, Any]:
    """Return `attributes` with `preset` applied to those that are None, or a string that is the default."""
    check_mode(name, mode := attributes["mode"])
    conventions = PRESETS[preset].get(str(mode), {}) if _check_preset(f"{name}: preset", preset) else {}
    antialias = optional(flag)(f"{name}: antialias", attributes["antialias"])
    if preset == "pytorch" and antialias and not conventions:
        conventions = ANTIALIASED
    result = attributes | {"mode": conventions.get("mode", mode)}
    for option, default in DEFAULTS.items():
        if attributes[option] is None or (isinstance(attributes[option], str) and attributes[option] == default):
            result[option] = conventions.get(option, default)
    return result
