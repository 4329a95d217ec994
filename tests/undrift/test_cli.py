import subprocess
import sys

import pytest

from undrift import cli as table


def test_help_and_completion_import_nothing_slow():
    script = (
        "import sys, undrift.cli as c\n"
        "for words in ([], ['deploy'], ['deploy', 'run'], ['choose']):\n"
        "    assert c.main([*words, '--help']) == 0\n"
        "sys.exit(', '.join({'torch', 'flwr', 'numpy', 'hydra'} & {*sys.modules}) or 0)"
    )
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr


def test_every_command_has_help(cli):
    for group, commands in ([], table.COMMANDS), (["deploy"], table.DEPLOY_COMMANDS):
        for command in commands:
            status, printed = cli(*group, command.__name__.rstrip("_"), "-h")
            assert status == 0
            assert command.__doc__.splitlines()[0] in " ".join(printed.split())
            assert "\\" not in printed


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ([], "Usage: undrift"),
        (["rn"], "Did you mean 'run'"),
        (["run", "--rounds", "3"], "--rounds"),
        (["report", "a", "b=1"], "b=1"),
        (["predict", "r"], "FILE"),
        (["predict", "r", "f", "--best", "--client", "0"], "only one of"),
        (["sweep", "--trials", "[/bold] :smile:"], "'[/bold] :smile:'"),
        (["new", "strategy", "[red]x[/red]"], "'[red]x[/red]'"),
    ],
)
def test_bad_arguments_give_status_2_and_are_quoted_as_typed(cli, words, named):
    status, printed = cli(*words)
    assert status == 2
    assert named in printed


def test_settings_may_stand_on_both_sides_of_a_flag(cli, monkeypatch):
    monkeypatch.setattr("undrift.cli.training._run_all", lambda settings: print(settings) or 1)
    assert cli("run", "seed=0,1", "-m", "rounds=2") == (1, "['seed=0,1', 'rounds=2']\n")


def test_the_shell_completes_a_command(cli, monkeypatch):
    monkeypatch.setenv("_UNDRIFT_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", "undrift deploy rev")
    monkeypatch.setenv("COMP_CWORD", "2")
    assert cli() == (0, "revoke\n")
