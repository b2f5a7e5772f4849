"""The one object that a rule is handed."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from graphopt.accuracy.calibration import Calibration
from graphopt.base.options import Options
from graphopt.base.types import Array
from graphopt.files import walk
from graphopt.graph.builder import Builder
from graphopt.graph.decline import Decline
from graphopt.graph.editor import Editor
from graphopt.graph.rounding import StepSources
from graphopt.rewrite.target import Target

Evaluate = Callable[[Sequence[ir.Value]], list[Array | ir.TensorProtocol]]

_MIN_GROWTH_BYTES = 32_000
_GROWTH_SHARE = 0.1


class Rewriter(Builder):
    """Reads the model and drafts replacements.

    graph: the graph or body being visited.
    passes: the names of those that the run includes.
    """

    def __init__(
        self,
        editor: Editor,
        target: Target,
        passes: Sequence[str],
        options: Options,
        evaluate: Evaluate,
    ) -> None:
        super().__init__(editor.model, editor.shapes)
        self.graph = editor.model.graph
        self.target = target
        self.passes = passes
        self.options = options
        self._editor = editor
        self._evaluate = evaluate
        self._calibration: Calibration | None = None
        steps = StepSources(walk.tops(self.model), self.model.functions)
        editor.on_replace.append(steps.replacing)

    def evaluate(self, values: Sequence[ir.Value]) -> list[Array]:
        """Compute values that follow from constants in ONNX Runtime, or decline if it cannot."""
        return [np.asarray(each) for each in self._evaluate(values)]

    def folded(self, values: Sequence[ir.Value]) -> list[Array | ir.TensorProtocol]:
        """The same for values that become constants. Large ones are tensors in a file."""
        return self._evaluate(values)

    @property
    def calibration(self) -> Calibration:
        """The budget and samples for lossy rewrites. Declines unless the run has a budget."""
        if self._calibration is None:
            raise Decline("lossy rewrites need Phase.QUANTIZE, and a budget such as --min-sqnr")
        return self._calibration

    def is_kept(self, node: ir.Node) -> bool:
        """Whether `--keep` protects `node`. A rewrite that would remove it is dropped whole."""
        return self._editor.is_kept(node)

    @property
    def allowed_growth(self) -> int:
        """By how many more bytes the constants may grow under `--fold-limit`."""
        first, now = self._editor.first_weight_bytes, self._editor.weight_bytes
        limit = self.options.fold_limit
        if limit is None:
            limit = max(_MIN_GROWTH_BYTES, int(first * _GROWTH_SHARE))
        return max(first + limit - now, 0)

    def _finish_attempt(self) -> tuple[list[ir.Node], list[ir.Node]]:
        """Hand the driver the nodes seen and the nodes drafted, and start afresh."""
        seen, drafts = [node for node in self._seen if node.graph is not None], self._drafts
        self._seen, self._drafts = {}, []
        return seen, drafts
