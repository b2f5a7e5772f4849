"""The samples that lossy rewrites are fitted to, and those that they are judged on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from graphopt.base.errors import InputError
from graphopt.check.accuracy import LayerChoice
from graphopt.check.lab import Lab
from graphopt.check.trial import Trial, open_trial
from graphopt.graph.editor import Editor
from graphopt.ort.arrays import Feeds

_HOLD_OUT_EVERY = 4
_MOST_HELD_OUT = 16


@dataclass(frozen=True)
class Split:
    """Samples, and the numbers of those in each part. `source` is as in `Accuracy`."""

    samples: Sequence[Feeds]
    source: str
    fitting: Sequence[int]
    held_out: Sequence[int]

    @classmethod
    def of(cls, samples: Sequence[Feeds], source: str) -> "Split":
        """Hold out every fourth sample, or fewer spread evenly. A lone sample serves twice."""
        count = len(samples)
        if count == 1:
            return cls(samples, "calibration" if source == "held-out" else source, [0], [0])
        every = min(count, max(_HOLD_OUT_EVERY, count // _MOST_HELD_OUT))
        held_out = range(every - 1, count, every)[:_MOST_HELD_OUT]
        return cls(samples, source, [at for at in range(count) if at not in held_out], held_out)


def require_numbers(samples: Sequence[Feeds]) -> None:
    """Minus infinity passes, since masks hold it."""
    for number, feeds in enumerate(samples, 1):
        for name, content in feeds.items():
            is_float = isinstance(content, np.ndarray) and content.dtype.kind == "f"
            if is_float and not (content < np.inf).all():
                raise InputError(
                    f"calibration sample {number} of {len(samples)} has NaN or infinity in "
                    f"'{name}'; remove or repair that sample"
                )


class Calibration:
    """What a lossy rule has to work with: `rw.calibration`.

    min_sqnr: the budget, in dB, that every float output must meet on the held-out samples.
    fitting, held_out: the numbers of the samples. Nothing may be fitted to held-out ones.
    is_synthetic: the user gave no samples, so these say little about real inputs.
    choices, notes: what the report will say. Rules append to them.
    """

    def __init__(self, editor: Editor, lab: Lab, split: Split, min_sqnr: float) -> None:
        self.min_sqnr = min_sqnr
        self.fitting, self.held_out = split.fitting, split.held_out
        self.is_synthetic = split.source == "synthetic"
        self.choices: list[LayerChoice] = []
        self.notes: list[str] = []
        self._editor, self._lab, self._samples = editor, lab, split.samples

    def trial(
        self,
        values: Sequence[ir.Value],
        replace: Mapping[ir.Value, ir.Value] | None = None,
        free: Sequence[ir.Value] = (),
    ) -> Trial:
        """Open a session that computes `values`, of the main graph or drafted on it.

        replace: values, and the outputs of drafted nodes that stand in for them in this trial.
        free: drafted constants that `Trial.run` may give other data of the same rank, or for a
            scalar of any.
        """
        return open_trial(self._editor, self._lab, self._samples, values, replace or {}, free)
