"""The tables and sentences that every form of the report shares."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from graphopt.base.types import Aside
from graphopt.base.units import counted, format_size
from graphopt.check.compare.exemptions import Exemption
from graphopt.check.evidence import Evidence, Method, Outcome, RuntimeCheck, Verdict
from graphopt.report.data import Report
from graphopt.rewrite.records import RewriteRecord

_WARNED_REWRITES = 10
_LISTED_SIZES, _LISTED_INPUTS, _LISTED_PASSES = 12, 3, 4


@dataclass(frozen=True)
class Table:
    headings: Sequence[str]
    rows: Sequence[Sequence[str | int]]


@dataclass(frozen=True)
class PassTotals:
    name: str
    records: list[RewriteRecord]

    def count(self, verdict: str) -> int:
        return sum(record.verdict == verdict for record in self.records)

    @property
    def error(self) -> float:
        return largest_error(self.records)


def by_pass(report: Report) -> list[PassTotals]:
    """The passes that proposed anything, in the order of their first proposals."""
    records = defaultdict(list)
    for record in report.rewrites:
        records[record.pass_name].append(record)
    return [PassTotals(name, found) for name, found in records.items()]


def largest_error(records: Sequence[RewriteRecord]) -> float:
    return max((record.error for record in records if record.committed), default=0.0)


def format_error(error: float) -> str:
    return f"{error:.1e}" if error else "0"


def format_change(before: int, after: int) -> str:
    if before == after or not before:
        return ""
    share = (after - before) / before
    return f"{share:+.0%}" if abs(share) >= 0.01 else f"{share:+.1%}" if abs(share) >= 0.001 else ""


def format_operators(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{n} {name}" if n > 1 else name for name, n in counts.items()) or "nothing"


def operator_counts(report: Report) -> list[tuple[str, int, int]]:
    """Each operator with its count before and after, the most frequent first."""
    before, after = Counter(report.before.operators), Counter(report.after.operators)
    counts = [(name, before[name], after[name]) for name in before | after]
    return sorted(counts, key=lambda row: (-max(row[1:]), -row[2]))


def totals(report: Report) -> Table:
    old, new = report.before, report.after
    rows = [
        ["Nodes", f"{old.nodes:,}", f"{new.nodes:,}", format_change(old.nodes, new.nodes)],
        ["Size", *map(format_size, (old.bytes, new.bytes)), format_change(old.bytes, new.bytes)],
    ]
    if old.opset != new.opset:
        rows.append(["Opset", str(old.opset), str(new.opset), ""])
    return Table(["", "Before", "After", "Change"], rows)


def overview(report: Report) -> Table:
    """The totals, and then the operators whose number changed."""
    table = totals(report)
    rows = [
        [name, f"{before:,}", f"{after:,}", f"{after - before:+,}"]
        for name, before, after in operator_counts(report)
        if before != after
    ]
    return Table(table.headings, [*table.rows, *rows])


def _verdicts(report: Report) -> str:
    return ", ".join(f"{report.count(verdict):,} {verdict}" for verdict in Verdict)


def change_sentences(report: Report) -> list[str]:
    """The verdicts on the rewrites, and the passes that did most."""
    if not report.rewrites:
        return [rewrites_sentence(report)]
    verdicts = _verdicts(report)
    counts = Counter(record.pass_name for record in report.rewrites if record.committed)
    listed = [f"{name} ({count:,})" for name, count in counts.most_common(_LISTED_PASSES)]
    others = f" and {counted(len(counts) - len(listed), 'other')}" * (len(counts) > len(listed))
    return [f"Rewrites: {verdicts}."] + [f"Passes: {', '.join(listed)}{others}."] * bool(listed)


def pass_table(report: Report) -> Table:
    rows: list[list[str | int]] = [
        [each.name, *map(each.count, Verdict), format_error(each.error)] for each in by_pass(report)
    ]
    return Table(["Pass", *(verdict.title() for verdict in Verdict), "Largest error"], rows)


def rewrites_sentence(report: Report) -> str:
    if not report.rewrites:
        return f"No pass found anything to rewrite. Checks ran on the {report.provider} provider."
    verdicts = _verdicts(report)
    error = format_error(largest_error(report.rewrites))
    counts = Counter(r.method for r in report.rewrites if r.verdict is Verdict.VERIFIED)
    methods = ", ".join(f"{counts[method]:,} {method}" for method in Method)
    return (
        f"Rewrites: {verdicts}, on the {report.provider} provider; "
        f"largest error {error} of an output's scale. Of the verified: {methods}."
    )


def check_subject(report: Report) -> str:
    """What `model_check` is about. With a budget, that is not the model that was written."""
    subject = "Whole models" if len(report.models) > 1 else "Whole model"
    return f"{subject}, before lossy rewrites" if report.accuracy else subject


def model_sentence(check: Evidence, subject: str = "Whole model") -> str:
    """How far a whole model was checked."""
    if check.verdict is not Verdict.VERIFIED:
        return f"{subject}: {check.verdict}: {check.reason}"
    given = f"{check.given_samples} given" if check.given_samples else "all made up"
    floor = f" (noise floor {format_error(check.noise_floor)})" if check.noise_floor else ""
    device = f" On {check.device}, {check.placement}." if check.placement else ""
    return (
        f"{subject}: verified on {counted(check.samples, 'input')} ({given}) at "
        f"{counted(len(check.shapes), 'size')}, on the {check.provider} provider; "
        f"largest error {format_error(check.error)}{floor}.{device}"
    )


def runtime_sentence(check: RuntimeCheck) -> str:
    """How a model fares in a further runtime, and how the original does if that is worse."""
    finding = f"{check.verdict}: {check.reason}"
    if check.verdict is Outcome.BUILT:
        finding = "an engine was built, and not run"
    elif check and check.accuracy:
        finding = f"the budget is met, with {check.accuracy.figures}"
    elif check:
        finding = f"verified on {counted(check.samples, 'input')}"
        finding += f"; largest error {format_error(check.error)}"
    subject = f"{check.model} in" if check.model else "In"
    sentence = f"{subject} {check.name} {check.version}: {finding}."
    if check.original_fault == check.reason != "":
        sentence += " The original fails in the same way."
    elif check.original_fault:
        cure = "The result cures that" if check else "The result does not cure that"
        sentence += f" As for the original, {check.original_fault}. {cure}."
    return sentence


def deployment_sentences(report: Report) -> list[str]:
    """Where the result runs."""
    oldest = report.oldest_onnxruntime
    loads = f"ONNX Runtime loads the result from release {oldest} on."
    return [
        *map(runtime_sentence, report.runtimes),
        loads if oldest else "No release of ONNX Runtime is known to load the result.",
    ]


def sizes_sentence(check: Evidence) -> str | None:
    """The shapes that were run, of the inputs whose shape varied, and those that could not be."""
    runs = [*check.shapes, *check.failing_shapes]
    names = dict.fromkeys(name for run in runs for name in run)
    histories = {name: tuple(_format_shape(run.get(name)) for run in runs) for name in names}
    # Of inputs that vary together, such as the layers of a cache, the first speaks for all.
    speakers = {seen: name for name, seen in reversed(histories.items()) if len(set(seen)) > 1}
    shown = [name for name in names if name in speakers.values()][:_LISTED_INPUTS]

    def listed(found: Sequence[Mapping[str, list[int]]]) -> str:
        sizes = list(
            dict.fromkeys("/".join(_format_shape(run.get(n)) for n in shown) for run in found)
        )
        return ", ".join(sizes[:_LISTED_SIZES]) + ", ..." * (len(sizes) > _LISTED_SIZES)

    if not (shown and check.shapes) or len(check.models) > 1:
        return None
    failing = f" The original itself fails at {listed(check.failing_shapes)}." * bool(
        check.failing_shapes
    )
    return f"Sizes of {'/'.join(shown)}: {listed(check.shapes)}.{failing}"


def _format_shape(shape: list[int] | None) -> str:
    return "x".join(map(str, shape)) if shape else "-"


def check_notes(check: Evidence) -> list[str]:
    found = [*check.notes, *(f"exemption {each}: {each.meaning}" for each in check.exceptions)]
    if check.left_out:
        left_out = ", ".join(check.left_out)
        found.append(f"for their cost, the whole model was not run on {left_out}")
    return found


def notes_to_act_on(report: Report) -> list[str]:
    return [note for note in _own_notes(report) if not isinstance(note, Aside)]


def _own_notes(report: Report) -> list[str]:
    found = [*report.notes, *report.model_check.notes]
    used = {name for record in report.rewrites for name in record.definitions}
    if names := sorted(used.union(report.model_check.definitions)):
        found.append(f"reference definitions were used in checking {', '.join(names)}")
    return list(dict.fromkeys(found))


def notes(report: Report) -> list[str]:
    """With the ones on how the checks went."""
    found = [*_own_notes(report), *check_notes(report.model_check)]
    for exemption in Exemption:
        if passes := dict.fromkeys(
            r.pass_name for r in report.rewrites if exemption in r.exceptions and r.committed
        ):
            found = [note for note in found if not note.startswith(f"exemption {exemption}:")]
            places = [*passes, *["the whole model"] * (exemption in report.model_check.exceptions)]
            found.append(f"exemption {exemption}, for {', '.join(places)}: {exemption.meaning}")
    if skipped := dict.fromkeys(label for record in report.rewrites for label in record.left_out):
        found.append(f"for their cost, some rewrites were not run on {', '.join(skipped)}")
    if idle := len(doubtful(report)) - sum(r.committed for r in doubtful(report)):
        found.append(f"{counted(idle, 'rewrite')} left out, as not verified")
    return list(dict.fromkeys(found))


def setting_sentence(report: Report) -> str:
    """What it takes to repeat the run."""
    versions = ", ".join(f"{name} {number}" for name, number in report.versions.items())
    options = ", ".join(f"{name}={setting!r}" for name, setting in report.options.items())
    return f"Made with {versions}. Seed {report.seed}. Options: {options or 'the defaults'}."


def doubtful(report: Report) -> list[RewriteRecord]:
    """The rewrites that were not verified, the rejected ones first."""
    records = [record for record in report.rewrites if record.verdict is not Verdict.VERIFIED]
    return sorted(records, key=lambda record: record.verdict is not Verdict.REJECTED)


def describe_doubt(record: RewriteRecord) -> str:
    fate = "committed unchecked" if record.committed else record.verdict
    reason = f": {record.reason}" if record.reason else ""
    place = f" (reproducer: {record.reproducer})" if record.reproducer else ""
    rule = f"{record.pass_name}/{record.rule}" + f" in {record.model}" * bool(record.model)
    return f"rewrite {record.id} of {rule} was {fate}{reason}{place}"


def warnings(report: Report) -> list[str]:
    """What a user has to hear even from a quiet run."""
    alike: dict[object, list[RewriteRecord]] = defaultdict(list)
    for record in doubtful(report):
        alike[record.pass_name, record.rule, record.verdict, record.reason].append(record)
    groups, lines = list(alike.values()), list(dict.fromkeys(report.problems))
    for first, *others in groups[:_WARNED_REWRITES]:
        lines.append(describe_doubt(first) + f"; and {len(others):,} more like it" * bool(others))
    if more := sum(map(len, groups[_WARNED_REWRITES:])):
        lines.append(f"and {more:,} more; --report lists them all")
    if report.model_check.verdict is Verdict.UNCHECKED:
        lines.append(f"the whole model was not checked: {report.model_check.reason}")
    return lines
