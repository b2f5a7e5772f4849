"""The original as the user wants to call it. Every result is checked against that."""

import onnx_ir as ir

from graphopt.base.options import Options
from graphopt.graph.interface import fix_sizes, keep_outputs
from graphopt.graph.io_layout import set_io_layout
from graphopt.graph.io_types import set_io_types


def edit_interface(model: ir.Model, options: Options) -> list[str] | None:
    """Edit `model` as the options ask. Returns notes for the report, or None if they do not."""
    notes = []
    if options.dim or options.shape:
        fix_sizes(model, options.dim, options.shape)
    if options.outputs:
        keep_outputs(model, options.outputs)
    if options.io_layout:
        changed, layout = (
            ", ".join(set_io_layout(model, options.io_layout)),
            options.io_layout.upper(),
        )
        notes.append(
            f"changed to {layout}: {changed}" if changed else f"the images were {layout} already"
        )
    if options.io_type:
        set_io_types(model, options.io_type)
    is_edited = (
        options.dim or options.shape or options.outputs or options.io_layout or options.io_type
    )
    return notes if is_edited else None
