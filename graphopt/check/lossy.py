"""Checking one lossy rewrite against the error that it predicts for itself."""

from collections.abc import Sequence

from graphopt.check.captures import Captures, type_of
from graphopt.check.fragment import Fragment, Fragments, Unwritable, input_name
from graphopt.check.outcome import Outcome, Verdict
from graphopt.check.region import Regions
from graphopt.check.reproducer import Reproducers
from graphopt.check.trial_job import largest_error
from graphopt.graph.change import Change
from graphopt.graph.editor import Editor
from graphopt.ort.arrays import Feeds, Stored, fetch
from graphopt.ort.session import RunError
from graphopt.ort.worker import WorkerError

# A prediction holds on average; a sample of a few elements scatters around it.
_SLACK = 2.0


class LossyChecker:
    """Runs both sides on values from `feeds`. Probes would leave the ranges that were fitted."""

    def __init__(
        self, editor: Editor, fragments: Fragments, feeds: Sequence[Feeds], reproducers: Reproducers
    ) -> None:
        self._fragments, self._reproducers = fragments, reproducers
        self._captures = Captures(fragments, editor.order, feeds)
        self._regions = Regions()
        editor.on_replace.append(self._captures.replaced)

    def check(self, change: Change, title: str) -> Outcome:
        try:
            return self._check(change, title)
        except (RunError, Unwritable, WorkerError) as error:
            return Outcome(Verdict.UNCHECKED, str(error))

    def _check(self, change: Change, title: str) -> Outcome:
        region, lab = self._regions.of(change), self._fragments.lab
        cases: list[dict[str, Stored]] = []
        for run in self._captures.runs:
            # What replaces an output inherits its value, so later checks get unrounded inputs too.
            if found := self._captures.values([*region.inputs, *region.old_outputs], run):
                cases.append({input_name(at): found[at] for at in range(len(region.inputs))})
        if not cases:
            return Outcome(Verdict.UNCHECKED, "no sample reaches it")
        types = {v: type_of(v, cases[0][input_name(at)]) for at, v in enumerate(region.inputs)}
        old, new = (
            Fragment(types, nodes, outputs, spelled=lab.definitions.stand_ins(nodes))
            for nodes, outputs in (
                (region.old_nodes, region.old_outputs),
                (region.new_nodes, region.new_outputs),
            )
        )
        programs = self._fragments.program(old), self._fragments.program(new)
        result = lab.call(largest_error, *programs, lab.backend(), cases)
        predicted = change.error or 0.0
        if isinstance(result, str):
            reason, feeds = f"the new nodes fail: {result}", cases[0]
        elif result.rms <= _SLACK * predicted:
            return Outcome(Verdict.VERIFIED, probes=len(cases), error=result.relative)
        else:
            reason = (
                f"its error is {result.rms:.3g} (root mean square), not at most {predicted:.3g}"
            )
            feeds = cases[result.case]
        sides = self._fragments.standalone(old, feeds), self._fragments.standalone(new, feeds)
        fetched = {name: fetch(stored) for name, stored in feeds.items()}
        folder = self._reproducers.write(title, reason, sides, fetched)
        return Outcome(Verdict.REJECTED, reason, reproducer=folder)
