"""SVG rendering of the output region that each tile computes."""

from collections.abc import Mapping
from xml.etree.ElementTree import Element, SubElement, tostring

from migx.device import Plan

PANEL_WIDTH, PANEL_HEIGHT, MARGIN, CAPTION_HEIGHT = 720, 240, 16, 44


def render_plans_svg(plans: Mapping[str, Plan]) -> bytes:
    """Return an SVG document with one panel per plan, captioned with its key in `plans`."""
    size = {
        "width": str(PANEL_WIDTH + 2 * MARGIN),
        "height": str(len(plans) * (PANEL_HEIGHT + CAPTION_HEIGHT + MARGIN) + MARGIN),
    }
    svg = Element(
        "svg", {"xmlns": "http://www.w3.org/2000/svg", "font-family": "sans-serif", "font-size": "12", **size}
    )
    SubElement(svg, "rect", size, fill="white")
    for index, (label, plan) in enumerate(plans.items()):
        top = MARGIN + index * (PANEL_HEIGHT + CAPTION_HEIGHT + MARGIN)
        _draw_plan(SubElement(svg, "g", transform=f"translate({MARGIN} {top})"), label, plan)
    return tostring(svg, encoding="utf-8", xml_declaration=True)


def _draw_plan(panel: Element, label: str, plan: Plan) -> None:
    """Draw the last two axes that `plan` splits, at index 0 of any other split axes."""
    SubElement(panel, "text", y="12").text = f"{label} = {plan!r}"
    boxes = [(vertex.tile, (*vertex.output_box, slice(0, 1))) for vertex in plan.vertices if not vertex.level]
    if not boxes:
        return
    shape = [max(box[axis].stop for _, box in boxes) for axis in range(len(boxes[0][1]))]
    split_axes = [axis for axis in range(len(shape)) if any(box[axis].start for _, box in boxes)]
    *hidden_axes, y_axis, x_axis = [len(shape) - 1] * (2 - len(split_axes)) + split_axes
    directions = (y_axis, "vertical"), (x_axis, "horizontal")
    captions = [f"axis {axis} ({shape[axis]}) {direction}" for axis, direction in directions if axis in split_axes]
    captions += [f"index 0 of axis {axis}" for axis in hidden_axes]
    SubElement(panel, "text", y="30", fill="dimgray").text = ", ".join(captions) or "the entire result"
    for tile, box in boxes:
        if not any(box[axis].start for axis in hidden_axes):
            x, width = (
                PANEL_WIDTH * n / shape[x_axis] for n in (box[x_axis].start, box[x_axis].stop - box[x_axis].start)
            )
            y, height = (
                PANEL_HEIGHT * n / shape[y_axis] for n in (box[y_axis].start, box[y_axis].stop - box[y_axis].start)
            )
            bounds = {"x": x, "y": CAPTION_HEIGHT + y, "width": width, "height": height}
            style = {"fill": f"hsl({tile * 137.5 % 360:.0f}, 60%, 72%)", "stroke": "white", "stroke-width": "0.5"}
            rectangle = SubElement(panel, "rect", {name: f"{value:.2f}" for name, value in bounds.items()} | style)
            SubElement(rectangle, "title").text = f"tile {tile}"
            if width > 28 and height > 16:
                SubElement(panel, "text", x=f"{x + 4:.0f}", y=f"{CAPTION_HEIGHT + y + 13:.0f}").text = str(tile)
