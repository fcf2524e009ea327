import re
import subprocess
import sys

import pytest

import ranktrace
from ranktrace_cli.main import COMMANDS
from tests.evaluation.commands import cli

IMPORTED = """
import contextlib, io, sys
before = set(sys.modules)
from ranktrace_cli.main import main
for line in sys.argv[1:]:
    sys.argv[1:] = line.split()
    with contextlib.suppress(SystemExit), contextlib.redirect_stdout(io.StringIO()):
        main()
print(*{name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
"""


def imported_by(*lines):
    return set(subprocess.check_output([sys.executable, "-c", IMPORTED, *lines], text=True).split())


def test_the_overview_imports_only_the_standard_library():
    assert imported_by("--help") == {"ranktrace_cli"}


def test_no_command_s_help_imports_anything_heavy():
    found = imported_by(*(f"{name} --help" for name in COMMANDS))
    assert "typer" in found
    assert found <= {"ranktrace_cli", "typer", "annotated_doc", "click", "shellingham", "typing_extensions"}


def test_the_overview_lists_every_command_on_one_line_and_begins_with_the_demo():
    shown = cli("--help").stdout
    assert re.findall(r"^  ([a-z]+)  ", shown, re.M) == list(COMMANDS)
    assert "Start here:\n  demo " in shown and max(map(len, shown.splitlines())) <= 80
    assert cli(code=2).stdout == cli("-h").stdout == cli("help").stdout == shown


@pytest.mark.parametrize("name", [*COMMANDS, "difficulty train", "difficulty report", "difficulty predict"])
def test_a_command_s_help_explains_each_option_and_shows_no_python_type(name):
    shown = cli(*name.split(), "--help").stdout
    assert shown.startswith(f"Usage: ranktrace {name} ")
    assert not re.search(r"<\w+[>\[]|\[\[|default: (\(|None|False)", shown)
    assert not re.search(r"^  --\S+( \S+)?\n(?!   )", shown, re.M)


def test_options_are_listed_under_their_headings():
    shown = cli("replay", "--help").stdout
    assert shown.startswith("Usage: ranktrace replay [RUN] [OPTIONS]")
    assert re.search(r"Running the real code:\n  --live  +Run the real pipeline", shown)


def test_a_slip_in_the_command_gets_a_remedy():
    assert "Try `evaluate`" in cli("evalute", code=2).stderr
    assert "ranktrace --help" in cli("xyzzy", code=2).stderr
    assert "a command comes before --db" in cli("--db", "x", "runs", code=2).stderr


def test_the_version():
    assert cli("--version").stdout == f"ranktrace {ranktrace.__version__}\n"
