"""Hypothesis strategies for models, to test passes on graphs that nobody thought of.

@given(graphopt.testing.strategies.examples())
def test_my_pass(example):
    result = graphopt.optimize(example.model, plugins=[my_plugin], enable=["my-pass"])
    ...  # run `result.model` on each of `example.samples`
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import onnx
from hypothesis import strategies as st

from graphopt.testing.generator import arithmetic, blocks, layers, movement
from graphopt.testing.generator.sketch import Sketch, Tensor

__all__ = ["STEPS", "Example", "Sketch", "Step", "Tensor", "examples"]

# Adds nodes after a tensor and returns their result, or None if that tensor does not suit.
Step = Callable[[Sketch, Tensor], Tensor | None]

STEPS: Sequence[Step] = (*movement.STEPS, *arithmetic.STEPS, *layers.STEPS, *blocks.STEPS)


@dataclass(frozen=True, repr=False)
class Example:
    """A valid model with dynamic sizes, and inputs of several sizes on which it runs."""

    model: onnx.ModelProto
    samples: list[dict[str, Any]]

    def __repr__(self) -> str:
        return onnx.printer.to_text(self.model)


@st.composite
def examples(
    draw: st.DrawFn,
    *,
    steps: Sequence[Step] = STEPS,
    max_steps: int = 12,
    opsets: Sequence[int] = (17, 13, 18, 21, 23, 14, 12, 11, 9, 7),
    dtypes: Sequence[str] = ("float32",),
) -> Example:
    """Models of up to `max_steps` steps. Most follow the one before; some branch off earlier.

    Each model uses only a few kinds of step, so that those meet each other often.
    """
    sketch = Sketch(draw, draw(st.sampled_from(opsets)), draw(st.sampled_from(dtypes)))
    kinds = draw(
        st.lists(st.sampled_from(steps), min_size=min(3, len(set(steps))), max_size=8, unique=True)
    )
    tensors = [sketch.new_input()]
    for _ in range(draw(st.integers(max_steps // 3, max_steps))):
        source = sketch.pick(tensors) if sketch.rarely() else tensors[-1]
        if (result := sketch.pick(kinds)(sketch, source)) is not None and result.is_modest:
            tensors.append(result)
    if len(tensors) == 1:
        tensors.append(sketch.node("Relu", tensors[0]))
    outputs = [t for t in tensors[1:-1] if not sketch.is_read(t) or sketch.rarely(12)]
    return Example(sketch.model([*outputs, tensors[-1]]), sketch.samples)
