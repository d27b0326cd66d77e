"""The `megasel` command finds its subcommands, and ends a mistake with one message."""

import pytest

from megasel import __version__
from megasel.cli.failure import run_command
from megasel.cli.main import COMMANDS, main

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("command", COMMANDS)
def test_each_listed_command_has_its_help(command, capsys):
    assert main([]) == 0
    assert f"\n  {command} " in capsys.readouterr().out
    assert main([command, "--help"]) == 0
    usage = capsys.readouterr().out.splitlines()[0]
    assert command in usage


def test_the_version_is_printed(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"megasel {__version__}\n"


@pytest.mark.parametrize(
    ("argv", "message"),
    [(["train"], "unknown command 'train'; choose from pretrain"), (["export"], "--load")],
)
def test_a_mistake_gives_one_message_and_status_2(argv, message, capsys):
    assert main(argv) == 2
    printed = capsys.readouterr()
    assert not printed.out
    assert printed.err.count("megasel: error: ") == 1
    assert message in printed.err


def test_an_interrupt_gives_the_shells_status_for_sigint():
    def interrupted(_argv):
        raise KeyboardInterrupt

    assert run_command(interrupted, []) == 130
