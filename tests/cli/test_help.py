"""These also run on the oldest typer that is admitted: see `make test-floors`."""

import pytest

from graphopt import cli

COMMANDS = ["optimize", "verify", "inspect", "bench", "passes", "build", "demo"]


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_its_help(command, capsys):
    assert cli.run([command, "--help"]) == 0
    assert f"graphopt {command}" in capsys.readouterr().out


def test_no_flag_takes_the_name_of_its_placeholder(capsys):
    cli.run(["optimize", "--help"])
    flags = [word for word in capsys.readouterr().out.split() if word.startswith("--")]
    assert "--layout" in flags and all(flag == flag.lower() for flag in flags)
