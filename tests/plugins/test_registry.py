"""Discovery, faults, and the choice and order of passes."""

from types import SimpleNamespace

import pytest

import graphopt
from graphopt import CheckError, InputError, Pass, Phase, op
from graphopt.base.options import Options
from graphopt.plugins.plan import make_plan
from graphopt.plugins.registry import load_registry
from graphopt.testing import assert_fires, operators, parse

MODEL = parse("g (float[N,4] x) => (float[N,4] y) { a = Identity(x)  y = Relu(a) }")
HOOK = "import graphopt\n@graphopt.hookimpl\ndef graphopt_passes():\n    return {}\n"


def planned(*plugins, **options):
    plan = make_plan(load_registry(plugins), Options(**options))
    return [found.name for found in plan.passes]


@pytest.mark.parametrize(
    ("source", "fault"),
    [
        ("import absent_module", "No module named 'absent_module' (faulty.py, line 1)"),
        ("def (", "SyntaxError"),
        ("raise SystemExit(4)", "SystemExit: 4"),
        ("x = 1", "no function marked @graphopt.hookimpl"),
        (HOOK.replace("_passes", "_pases").format("[]"), "unknown hook 'graphopt_pases'"),
        (HOOK.format("1 / 0"), "division by zero (faulty.py, line 4)"),
        (HOOK.format("[42]"), "returned int, not a Pass"),
        (HOOK.format("[graphopt.Pass('a,b', [])]"), "must be one word"),
        (HOOK.format("[graphopt.Pass('p', [print])]"), "marked @rule"),
        (HOOK.format("[graphopt.Pass('p', [], after=3)]"), "lists of pass names"),
        (HOOK.format("[graphopt.model_pass('p', lambda m: 1 / 0)]"), "(faulty.py, line 4)"),
        (HOOK.format("[graphopt.model_pass('p', lambda m: None)]"), "not an onnx.ModelProto"),
        (HOOK.format("[graphopt.model_pass('p', lambda m: type(m)())]"), "a broken model"),
        (HOOK.format("[graphopt.surgeon_pass('p', lambda g: 'done')]"), "not a Graph or None"),
    ],
)
def test_a_faulty_plugin_is_named_and_the_run_goes_on(source, fault, tmp_path):
    (path := tmp_path / "faulty.py").write_text(source)
    result = graphopt.optimize(MODEL, plugins=[path])
    [problem] = result.report.problems
    assert str(path) in problem
    assert fault in problem
    assert operators(result.model) == {"Relu": 1}


def test_strict_fails_on_a_faulty_plugin():
    with pytest.raises(CheckError, match="broken"):
        graphopt.optimize(MODEL, plugins=[graphopt.model_pass("broken", len)], strict=True)


def grow(model):
    """Put one more Max after the last node, each time."""
    last = model.graph.node[-1]
    last.output[0] = name = f"grown_{len(model.graph.node)}"
    model.graph.node.add(op_type="Max", input=[name, name], output=["y"])
    return model


@graphopt.rule(op.Relu("x"))
def again(rw, x):
    return rw.op.Relu(x)


@pytest.mark.parametrize("restless", [graphopt.model_pass("loop", grow), Pass("loop", [again])])
def test_a_pass_that_never_settles_leaves_no_trace(restless):
    result = graphopt.optimize(MODEL, plugins=[restless])
    [problem] = result.report.problems
    assert problem.startswith("pass loop (the caller) never settles")
    assert operators(result.model) == {"Relu": 1}


def test_a_broken_installed_plugin_is_named_with_its_package(tmp_path, monkeypatch):
    (info := tmp_path / "acme_passes-2.1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: acme-passes\nVersion: 2.1\n")
    (info / "entry_points.txt").write_text("[graphopt]\nacme = acme_absent\n")
    monkeypatch.syspath_prepend(tmp_path)
    registry = load_registry()
    assert "acme-passes 2.1 was left out" in registry.problems[0]
    assert "clean-up" in registry.passes
    with pytest.raises(InputError, match=r"no pass 'acme'.*acme-passes 2\.1"):
        make_plan(registry, Options(enable=["acme"]))


def test_clashing_names_name_both_plugins(tmp_path):
    (path := tmp_path / "mine.py").write_text(HOOK.format("[graphopt.Pass('clean-up', [])]"))
    with pytest.raises(InputError, match=r"both graphopt \S+ and .*mine\.py .* 'clean-up'"):
        load_registry([path])


def test_a_file_given_twice_is_one_plugin(tmp_path):
    (path := tmp_path / "mine.py").write_text(HOOK.format("[graphopt.Pass('mine', [])]"))
    assert planned(path, str(path)).count("mine") == 1


def test_a_missing_file_is_bad_usage(tmp_path):
    with pytest.raises(InputError, match="no plugin file"):
        load_registry([tmp_path / "absent.py"])


def test_the_choice_of_passes():
    mine = Pass("mine", [])
    assert "mine" in planned(mine)
    assert "mine" not in planned(mine, skip=["mine"])
    assert "onnxsim" not in planned()
    assert planned(mine, passes=["fold-constants"]) == ["fold-constants"]
    assert planned(mine, passes=[], enable=["mine", "clean-up"]) == ["clean-up", "mine"]


def test_a_plugin_comes_first_in_its_phase_and_never_reorders_the_built_ins():
    first = graphopt.model_pass("first", lambda model: model)
    later = graphopt.model_pass("later", lambda model: model, after=["fold-constants"])
    names = planned(later, first)
    assert names[0] == "first"
    assert names[names.index("fold-constants") + 1] == "later"
    assert [name for name in names if name not in ("first", "later")] == planned()


@pytest.mark.parametrize("option", ["passes", "enable", "skip"])
def test_a_misspelled_pass_gets_the_nearest(option):
    with pytest.raises(InputError, match="did you mean 'clean-up'"):
        planned(**{option: ["cleanup"]})


def test_a_plugin_supplies_a_target():
    hooks = SimpleNamespace(
        graphopt_targets=graphopt.hookimpl(lambda: [graphopt.Target("tidy", "", ["clean-up"])])
    )
    assert planned(hooks, target="tidy") == ["clean-up"]


def test_before_and_after_hold_across_phases():
    early = Pass("early", [], phase=Phase.LAYOUT, before=["clean-up", "not-installed"])
    late = Pass("late", [], phase=Phase.CANONICALIZE, after=["middle"])
    plugins = [late, Pass("middle", [], phase=Phase.FOLD), early]
    names = ["early", "clean-up", "middle", "late"]
    plan = make_plan(load_registry(plugins), Options(passes=sorted(names)))
    assert [found.name for found in plan.passes] == names
    assert [found.phase for found in plan.passes] == [Phase.CANONICALIZE] * 2 + [Phase.FOLD] * 2


def test_an_impossible_order_is_refused():
    with pytest.raises(InputError, match="impossible order"):
        planned(Pass("a", [], before=["b"]), Pass("b", [], before=["a"]))


def test_options_reach_the_function_as_the_type_of_their_defaults():
    seen = []

    def look(graph, *, depth=1, share=0.5, eager=False, names=()):
        seen.append((depth, share, eager, names))

    settings = {"look.depth": "3", "look.share": 1, "look": {"eager": "true", "names": "a,b"}}
    plugins = [graphopt.surgeon_pass("look", look)]
    graphopt.optimize(MODEL, passes=["look"], plugins=plugins, pass_options=settings)
    assert repr(seen) == "[(3, 1.0, True, ('a', 'b'))]"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"look.dept": 1}, "did you mean 'depth'"),
        ({"look.depth": "deep"}, "takes a value like 1"),
        ({"lok.depth": 1}, "did you mean 'look'"),
        ({"depth": 1}, "names no pass"),
    ],
)
def test_wrong_options_are_refused(settings, message):
    look = graphopt.model_pass("look", lambda model, *, depth=1: model)
    with pytest.raises(InputError, match=message):
        planned(look, pass_options=settings)


def test_a_definition_checks_an_operator_that_has_no_kernel():
    @graphopt.definition("Square", domain="acme", providers=[])
    def square(builder, node):
        return [builder.op.Mul(node.inputs[0], node.inputs[0])]

    @graphopt.rule(op("Square", domain="acme")("x"))
    def spell_out(rw, x):
        return rw.op.Mul(x, x)

    model = parse("""<ir_version: 8, opset_import: ["": 17, "acme": 1]>
        g (float[N,4] x) => (float[N,4] y) { y = acme.Square(x) }""")
    hooks = SimpleNamespace(graphopt_definitions=graphopt.hookimpl(lambda: [square]))
    report = graphopt.optimize(model, plugins=[Pass("spell", [spell_out]), hooks]).report
    [record] = report.rewrites
    assert (record.verdict, record.definitions) == ("verified", ["acme::Square"])
    assert report.model_check.verdict == "verified"


def test_an_installed_pass_can_be_tested_by_name():
    assert operators(assert_fires("clean-up", MODEL)) == {"Relu": 1}
