import io
from dataclasses import replace
from html.parser import HTMLParser
from itertools import combinations

import pytest
from markdown_it import MarkdownIt
from rich.console import Console

import graphopt
from graphopt.accuracy.metrics import Accuracy, LayerChoice, OutputAccuracy
from graphopt.base.units import format_size, parse_size
from graphopt.report.diagram import diagram
from graphopt.report.html import to_html
from graphopt.report.markdown import to_markdown
from graphopt.report.terminal import show_report
from graphopt.rewrite.records import NodeSketch
from graphopt.testing import parse

NAME = "<script>a</script> [red]b[/red] | *c* _d_ `e` [f](g) &amp; @h \x1b[31m\nz"
SHOWN = "<script>a</script> [red]b[/red] | *c* _d_ `e` [f](g) &amp; @h \\x1b[31m z"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.texts = [], [], []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes += attrs

    def handle_data(self, data):
        self.texts.append(data.replace("\N{WORD JOINER}", ""))


@graphopt.rule(graphopt.op.Relu("x"))
def wrong(rw, x):
    return rw.op.Abs(x)


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    model = parse("g (float[N,4] x) => (float[N,4] y) { i = Identity(x)  y = Relu(i) }")
    graph = model.graph
    graph.output[0].name = graph.node[1].output[0] = graph.node[1].name = NAME
    folder = tmp_path_factory.mktemp("reproducers")
    plugins = [graphopt.Pass("wrong", [wrong])]
    report = graphopt.optimize(model, plugins=plugins, reproducers=folder).report
    layers = [LayerChoice(NAME, "Conv", "float", "too sensitive", 12.5), LayerChoice("b", "Gemm")]
    outputs = [OutputAccuracy(NAME, 31.0, 0.999, None)]
    return replace(report, accuracy=Accuracy(20, "held-out", 4, outputs, layers))


def test_the_page_is_offline_and_shows_names_as_text(report):
    page = Page(to_html(report, NAME))
    assert "script" not in page.tags
    assert all(link.startswith("#") for name, link in page.attributes if name in ("href", "src"))
    assert page.texts.count(SHOWN) >= 4


def test_the_page_draws_each_kind_and_names_the_reproducer(report):
    page = Page(to_html(report, "model"))
    assert page.tags.count("svg") == 4
    assert {"Identity", "Relu", "Abs", "12.5 dB", report.rewrites[1].reproducer} <= set(page.texts)


def test_a_page_of_5000_rewrites_stays_small(report):
    plain = replace(report.rewrites[0], drawing=None)
    html = to_html(replace(report, rewrites=[*report.rewrites, *[plain] * 5000]), "model")
    assert len(html) < 1_500_000
    assert html.count("<svg") == 4
    assert "and 5,000 like it" in html


def test_markdown_shows_names_as_text(report):
    markdown = to_markdown(report, NAME)
    page = Page(MarkdownIt().enable("table").render(markdown))
    assert not {"script", "em", "code", "a"} & set(page.tags)
    assert page.texts.count(SHOWN) == 2
    assert "@h" not in markdown


def test_the_terminal_shows_names_as_text(report):
    screen = Console(file=io.StringIO(), width=200)
    show_report(screen, report, NAME)
    assert screen.file.getvalue().count(SHOWN) == 3


def test_boxes_of_a_diagram_do_not_overlap_and_lie_below_their_sources():
    nodes = [
        NodeSketch("ReduceMean", ["x", "constant[1]"], ["mean"]),
        NodeSketch("Sub", ["x", "mean"], ["centred"]),
        NodeSketch("InstanceNormalization", ["centred", "constant[4]", "constant[4]"], ["n"]),
        NodeSketch("Add", ["n", "x"], ["y"]),
    ]
    drawn = diagram(nodes, {"y": "y"})
    assert len(drawn.boxes) == 9
    for a, b in combinations(drawn.boxes, 2):
        assert a.y != b.y or abs(a.x - b.x) >= (a.width + b.width) / 2
    for box in drawn.boxes:
        assert all(source.y < box.y for source in box.sources)
        assert 0 <= box.x - box.width / 2 < box.x + box.width / 2 <= drawn.width


def test_sizes():
    assert list(map(parse_size, [7, "7", "1.5 MB", "2KiB", "3k"])) == [7, 7, 1_500_000, 2048, 3000]
    assert list(map(format_size, [0, 999, 999_600, 12_340_000])) == [
        "0 B",
        "999 B",
        "1 MB",
        "12.3 MB",
    ]
