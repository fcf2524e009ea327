"""docs/commands.md, from the definitions that `--help` is made of."""

import inspect
import re

from ranktrace_cli.help import sections
from ranktrace_cli.main import COMMANDS, TASKS
from tests.manual.markdown import link, table
from tests.manual.parsing import parser

_OPENING = """\
# Commands

This page lists every command and option. `ranktrace COMMAND --help` prints the same, and `ranktrace --version`
prints the version. The [glossary](concepts.md#glossary) defines the words, and [JSON results](json.md) has the keys
of `--json`.

A command exits with 0 on success, 2 for bad usage or input, 70 if it crashes, 130 on Ctrl-C and 141 if its output
pipe is closed. Any other code is given with the command."""
_SHARED = ("--ray", "--db", "--json")


def paragraphs():
    tasks = {task: [name for name in COMMANDS if COMMANDS[name][0] in entries] for task, entries in TASKS.items()}
    shared = [row for row in sections(parser("diagnose").params)["Options"] if row[0].split()[0] in _SHARED]
    yield _OPENING
    yield table(["task", "commands"], [(task, ", ".join(link(n, n) for n in names)) for task, names in tasks.items()])
    yield "Many commands share these options:"
    yield table(["option", "meaning"], map(_cells, shared))
    for name in COMMANDS:
        yield f"## {name}"
        if parts := getattr(parser(name), "commands", None):
            for part, command in parts.items():
                yield f"### {name} {part}"
                yield from _command(f"{name} {part}", command, shared)
        else:
            yield from _command(name, parser(name), shared)


def _command(name, command, shared):
    yield f"`ranktrace {name} {' '.join(command.collect_usage_pieces(None))}`"
    yield _marked(inspect.cleandoc(command.help))
    groups = sections(command.params)
    rows = groups.pop("Arguments") + groups.pop("Options")
    yield table(["argument or option", "meaning"], [_cells(row) for row in rows if row not in shared])
    for heading, options in groups.items():
        yield table([heading, "meaning"], map(_cells, options))
    if also := [f"`{row[0].split()[0]}`" for row in rows if row in shared]:
        yield f"Shared options: {', '.join(also)}."


def _cells(row):
    spelling, meaning = row
    meaning = meaning.replace("[default: .]", "[default: the current folder]")
    return f"`{spelling}`", _marked(re.sub(r"\[default: (.*)\]$", r"Default: \1.", meaning))


def _marked(text):
    """With options and quoted patterns as code, which Markdown leaves alone."""
    return re.sub(r"(`[^`]*`)|(?<!\S)(--[\w-]+|'\S+')", lambda found: found[1] or f"`{found[2]}`", text)
