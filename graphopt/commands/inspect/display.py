"""An inspection, for a terminal or a log."""

from rich.console import Console

from graphopt.base.units import counted, format_size, with_prefix
from graphopt.commands.inspect.cost import Cost
from graphopt.commands.inspect.facts import Inspection
from graphopt.report.terminal import show_line, show_table


def show_inspection(console: Console, found: Inspection, title: str) -> None:
    summary = found.summary
    opsets = ", ".join(f"{domain} {version}" for domain, version in found.opsets.items())
    maker = f", from {found.producer}" if found.producer else ""
    show_line(console, f"{title}{maker}", "bold")
    show_line(console, f"{counted(summary.nodes, 'node')}, {format_size(summary.bytes)}, {opsets}")
    console.line()
    for heading, ports in (("Input", found.inputs), ("Output", found.outputs)):
        rows = [[port.name, port.type + ", has a default" * port.has_default] for port in ports]
        show_table(console, [heading, "Type"], rows)
    work = found.cost.multiply_adds
    operators = [
        [name, count, _amount(work[name]) if name in work else ""]
        for name, count in summary.operators.items()
    ]
    show_table(console, ["Operator", "Nodes", "Multiply-adds"], operators)
    weights = [
        [weight.name, weight.type, format_size(weight.bytes), ", ".join(weight.used_by)]
        for weight in found.largest_weights
    ]
    show_table(console, ["Largest weights", "Type", "Size", "Used by"], weights)
    parameters = counted(found.parameters, "parameter")
    show_line(console, f"Weights: {parameters} in {format_size(found.weight_bytes)}.")
    show_line(console, _cost_sentence(found.cost))
    console.line()
    advice = [[each.flag or "(no flag)", each.finding] for each in found.advice]
    show_table(console, ["graphopt optimize", "What could be improved"], advice)


def _cost_sentence(cost: Cost) -> str:
    total = _amount(sum(cost.multiply_adds.values()))
    sentence = f"Cost: {total} multiply-adds in convolutions and matrix products"
    if cost.assumed:
        sizes = ", ".join(f"{name}={size}" for name, size in cost.assumed.items())
        sentence += f", at {sizes} (--dim and --shape set others)"
    if cost.uncounted_nodes:
        sentence += f", without {counted(cost.uncounted_nodes, 'node')} of unknown size"
    return f"{sentence}."


def _amount(count: int) -> str:
    return with_prefix(count, "").strip()
