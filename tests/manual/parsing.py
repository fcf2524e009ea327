"""What can be checked of an example without running it."""

import ast
import functools
import pkgutil
import re
import shlex
import tomllib

import typer

from ranktrace_cli.main import COMMANDS, application
from tests.support import ROOT


@functools.cache
def parser(name):
    assert name in COMMANDS, f"no command is named {name}"
    return typer.main.get_command(application(name))


def flags(name):
    commands = getattr(parser(name), "commands", {name: parser(name)}).values()
    return {"--help", *(flag for command in commands for each in command.params for flag in each.opts)}


def parse(arguments):
    """Raises as `ranktrace` would for an unknown flag, a missing argument or a value of the wrong type."""
    if arguments in (["--help"], ["--version"]):
        return
    name, *rest = arguments
    command = parser(name)
    if hasattr(command, "commands"):
        command = command.commands[rest.pop(0)]
    command.make_context(name, rest)


def check_command(words):
    if words[:1] == ["ranktrace"]:
        parse(words[1:])
    elif words[:2] == ["pip", "install"]:
        known = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
        for extras in re.findall(r"(?:ranktrace|\.)\[(.*?)\]", shlex.join(words)):
            assert set(extras.split(",")) <= set(known), f"no such extra: {extras}"
    elif words[:1] == ["make"]:
        assert words[1] in re.findall(r"^(\w+):", (ROOT / "Makefile").read_text(), re.M), f"no such target: {words[1]}"
    for path in re.findall(r"(?<!\S)(?:examples|tests)/[\w./-]+", " ".join(words)):
        assert (ROOT / path).exists(), f"no such file: {path}"


def check_python(source):
    """It compiles, and each name that it takes from ranktrace is there and is public."""
    nodes, bound = list(ast.walk(ast.parse(source))), {"rt": "ranktrace"}
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("ranktrace"):
            bound |= {each.asname or each.name: f"{node.module}.{each.name}" for each in node.names}
    used = [ast.unparse(node).partition(".") for node in nodes if isinstance(node, ast.Attribute)]
    for path in [*bound.values(), *(f"{bound[first]}.{rest}" for first, _, rest in used if first in bound)]:
        if re.fullmatch(r"\w+(\.\w+)+", path):
            found = pkgutil.resolve_name(path)
            owner, _, last = path.rpartition(".")
            public = getattr(pkgutil.resolve_name(owner), "__all__", [last])
            assert last in public or isinstance(found, type(ast)), f"{path} is not public"
