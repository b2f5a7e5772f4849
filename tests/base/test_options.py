"""An option is declared once, and is then a flag, a keyword and a key."""

import pytest
import typer

import graphopt
from graphopt.base.options import FLAGS, Options, Role, options_for
from graphopt.cli.app import app
from graphopt.commands.build.config import read_config


def flags_of(command):
    return {
        flag for each in typer.main.get_command(app).commands[command].params for flag in each.opts
    }


def configured(tmp_path, line):
    (path := tmp_path / "graphopt.toml").write_text(f'{line}\nmodels = [{{model="a", output="b"}}]')
    return Options(**read_config(path)[0].options)


def test_the_commands_have_the_declared_flags():
    assert {flag.name for flag in FLAGS.values()} <= flags_of("optimize")
    taken = [name for name, flag in FLAGS.items() if flag.name in flags_of("verify")]
    assert taken == options_for(Role.VERIFY)
    with pytest.raises(TypeError, match="target"):
        graphopt.verify("a.onnx", "b.onnx", target="portable")


@pytest.mark.parametrize(
    ("name", "text", "setting"),
    [
        ("skip", "a, b", ["a", "b"]),
        ("keep", "a,b", ["a,b"]),
        ("dim", "a:0=1, b = 20", {"a:0": 1, "b": 20}),
        ("shape", "x=1x3", {"x": (1, 3)}),
        ("rename", "a=b, c = d", {"a": "b", "c": "d"}),
        ("fold_limit", "2kB", 2000),
        ("io_layout", "NHWC", "nhwc"),
        ("min_agreement", "y=0.5", {"y": 0.5}),
    ],
)
def test_text_is_read_alike_everywhere(name, text, setting, tmp_path):
    assert FLAGS[name].parse([text]) == setting
    assert getattr(Options(**{name: text}), name) == setting
    assert getattr(configured(tmp_path, f'{name} = "{text}"'), name) == setting


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("seed = 1.5", "`seed` takes a whole number, not 1.5"),
        ("seed = -1", "give 0 or more"),
        ("strict = 1", "`strict` takes true or false, not 1"),
        ("target = 3", "`target` takes text, not 3"),
        ("skip = 3", "`skip` takes a list, not 3"),
        ("skip = [3]", "`skip` takes text for each item, not 3"),
        ("dim = [3]", r"`dim` takes a table, not \[3\]"),
        ("shape = {x = [1, 2.5]}", "`shape` takes a whole number for each item, not 2.5"),
        ("min-sqnr = true", "`min-sqnr` takes a number, not True"),
        ('min-sqnr = {y = "high"}', "`min-sqnr` takes a number for each item, not 'high'"),
        ("inputs = {x = 1}", "`inputs` takes text"),
        ("metric = 1", "`metric` takes text"),
        ('rename = "a"', "cannot read --rename a; write OLD=NEW"),
    ],
)
def test_a_wrong_value_names_its_key_and_what_that_takes(line, message, tmp_path):
    with pytest.raises(graphopt.InputError, match=message):
        configured(tmp_path, line)


def test_paths_start_from_the_configuration(tmp_path):
    options = configured(tmp_path, 'plugin = "p.py"\ncustom-ops = ["l.so"]\ninputs = "x.npz"')
    found = [*options.plugins, *options.custom_ops, options.inputs]
    assert found == [tmp_path / name for name in ("p.py", "l.so", "x.npz")]


def test_a_limit_of_zero_is_a_budget():
    assert Options(min_sqnr=0).is_lossy and not Options().is_lossy
