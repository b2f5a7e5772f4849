"""What could be improved, with the flag for it."""

import shlex
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, starmap

import onnx_ir as ir

from graphopt.base.options import Options
from graphopt.base.units import counted
from graphopt.check.evaluation import Evaluator
from graphopt.check.evidence import Evidence, Verdict
from graphopt.check.execute.context import Context
from graphopt.files.load import load
from graphopt.files.ports import is_fixed, required_inputs
from graphopt.graph.builder import Builder
from graphopt.graph.editor import Editor
from graphopt.graph.shapes import Shapes
from graphopt.plugins.plan import make_plan
from graphopt.plugins.registry import Registry, load_registry
from graphopt.report.data import Summary
from graphopt.rewrite.driver import Driver, Restrictions
from graphopt.rewrite.rewriter import Rewriter


@dataclass(frozen=True)
class Advice:
    """`flag` is one of `graphopt optimize`, and is empty for what it does by default."""

    flag: str
    finding: str


def advise(model: ir.Model) -> list[Advice]:
    registry, reader = load_registry(), Builder(model, Shapes(model))
    targets = (each.advise(reader) for each in registry.targets.values() if each.advise)
    return [*_rehearsal(model, registry), *_open_sizes(model), *starmap(Advice, chain(*targets))]


def _rehearsal(model: ir.Model, registry: Registry) -> Iterator[Advice]:
    """Run the default passes on a copy without checking them, which is much quicker."""
    options = Options()
    plan = make_plan(registry, options)
    editor, context = Editor(load(model)), Context("cpu", options.seed)
    try:
        names = [found.name for found in plan.passes]
        rewriter = Rewriter(editor, plan.target, names, options, Evaluator(editor, context))
        driver = Driver(editor, rewriter, lambda *_: Evidence(Verdict.VERIFIED), Restrictions())
        driver.run(plan.passes)
    finally:
        context.scratch.close()
    if counts := Counter(record.pass_name for record in driver.journal.records):
        before, after = (Summary.of(each, 0).nodes for each in (model, editor.model))
        passes = ", ".join(f"{name} {count:,}" for name, count in counts.most_common())
        proposals = counted(counts.total(), "rewrite")
        yield Advice("", f"{before:,} nodes become {after:,} if {proposals} check out: {passes}")
    for hint in driver.journal.hints:
        yield Advice(hint.flags, hint.message)


def _open_sizes(model: ir.Model) -> Iterator[Advice]:
    dims = (dim for value in required_inputs(model) for dim in value.shape or ())
    names = dict.fromkeys(dim.value for dim in dims if isinstance(dim, ir.SymbolicDim))
    named = [name for name in names if name and name != "?"]
    if named:
        flag = "--dim " + shlex.quote(",".join(f"{name}=N" for name in named))
        yield Advice(
            flag, "if these sizes never vary, fixing them folds what is computed from them"
        )
    for value in required_inputs(model):
        if any(not is_fixed(dim) and str(dim) not in named for dim in value.shape or ()):
            sizes = ",".join(str(dim) if is_fixed(dim) else "N" for dim in value.shape or ())
            flag = "--shape " + shlex.quote(f"{value.name}={sizes}")
            yield Advice(
                flag, "this input has open sizes without names; fix them if they never vary"
            )
