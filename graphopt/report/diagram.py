"""Placing the nodes of a region in rows, for the HTML report to draw."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from graphopt.report.text import printable
from graphopt.rewrite.records import NodeSketch

BOX_HEIGHT = 24
_ROW_HEIGHT, _GAP, _MARGIN = 42, 14, 4
_LETTER_WIDTH, _PADDING = 6.8, 16
_LONGEST_NAME = 22
_DRAWN_RESULTS = 6
_CONSTANT = "constant["


@dataclass(eq=False)
class Box:
    """kind: "operator", "value", "constant", or "bend", where a long arrow crosses a row."""

    kind: str
    title: str = ""
    sources: list["Box"] = field(default_factory=list)
    row: int = 0
    x: float = 0.0

    @property
    def label(self) -> str:
        text = printable(self.title)
        is_long = self.kind == "value" and len(text) > _LONGEST_NAME
        return f"\N{HORIZONTAL ELLIPSIS}{text[1 - _LONGEST_NAME :]}" if is_long else text

    @property
    def width(self) -> float:
        return 0 if self.kind == "bend" else round(len(self.label) * _LETTER_WIDTH + _PADDING)

    @property
    def y(self) -> float:
        return _MARGIN + self.row * _ROW_HEIGHT


@dataclass(frozen=True)
class Diagram:
    width: float
    height: float
    boxes: list[Box]
    arrows: list[str]
    """SVG paths."""


def diagram(nodes: Sequence[NodeSketch], outputs: Mapping[str, str]) -> Diagram:
    """Lay out `nodes`. `outputs` maps the name of each result to the value that gives it."""
    boxes = _boxes(nodes, outputs)
    _assign_rows(boxes)
    boxes += _bends(boxes)
    rows: dict[int, list[Box]] = defaultdict(list)
    for box in boxes:
        rows[box.row].append(box)
    _place([rows[row] for row in sorted(rows)])
    left = min((box.x - box.width / 2 for box in boxes), default=0)
    for box in boxes:
        box.x = round(box.x - left + _MARGIN, 1)
    return Diagram(
        width=max((box.x + box.width / 2 for box in boxes), default=0) + _MARGIN,
        height=max((box.y for box in boxes), default=0) + BOX_HEIGHT + _MARGIN,
        boxes=[box for box in boxes if box.kind != "bend"],
        arrows=[_arrow(source, box) for box in boxes for source in box.sources],
    )


def _boxes(nodes: Sequence[NodeSketch], outputs: Mapping[str, str]) -> list[Box]:
    boxes: list[Box] = []
    makers: dict[str, Box] = {}

    def source(name: str) -> Box:
        if name.startswith(_CONSTANT):
            boxes.append(Box("constant", name.removeprefix("constant").replace(" ", "")))
            return boxes[-1]
        if name not in makers:
            makers[name] = Box("value", name)
            boxes.append(makers[name])
        return makers[name]

    for node in nodes:
        box = Box("operator", node.operator, list(map(source, node.inputs)))
        makers.update(dict.fromkeys(node.outputs, box))
        boxes.append(box)
    for name, value in list(outputs.items())[:_DRAWN_RESULTS]:
        box = Box("value", name, [source(value)])
        boxes.append(box)
    return boxes


def _assign_rows(boxes: Sequence[Box]) -> None:
    """Each box as low as its readers allow, so that weights sit by the nodes that use them."""
    for box in reversed(boxes):
        for source in box.sources:
            source.row = min(source.row, box.row - 1)
    top = min((box.row for box in boxes), default=0)
    for box in boxes:
        box.row -= top


def _bends(boxes: Sequence[Box]) -> list[Box]:
    """Reserve room in each row that an arrow crosses."""
    bends: dict[tuple[Box, int], Box] = {}
    for box in boxes:
        for position, source in enumerate(box.sources):
            for row in range(source.row + 1, box.row):
                bend = Box("bend", sources=[box.sources[position]], row=row)
                box.sources[position] = bends.setdefault((source, row), bend)
    return list(bends.values())


def _place(rows: Sequence[list[Box]]) -> None:
    """From the bottom up, put each box over its readers as far as its neighbours let it."""
    wishes: dict[Box, list[float]] = defaultdict(list)
    for row in reversed(rows):
        wished = {box: fmean(wishes[box] or [0]) for box in row}
        edge = -float("inf")
        for box in sorted(row, key=wished.__getitem__):
            box.x = max(wished[box], edge + _GAP + box.width / 2)
            edge = box.x + box.width / 2
        drift = fmean(box.x - wished[box] for box in row)
        for box in row:
            box.x -= drift
            for position, source in enumerate(box.sources):
                wishes[source].append(box.x + position - (len(box.sources) - 1) / 2)


def _arrow(source: Box, box: Box) -> str:
    start, end = source.y + BOX_HEIGHT, box.y
    middle = (start + end) / 2
    reach = max(box.width / 2 - _PADDING / 2, 0)
    x = round(box.x + max(-reach, min(reach, (source.x - box.x) / 3)), 1)
    onwards = f"v{BOX_HEIGHT}" if box.kind == "bend" else "m-3,-4l3,4l3,-4"
    return f"M{source.x},{start}C{source.x},{middle} {x},{middle} {x},{end}{onwards}"
