"""The command table, and the one place where errors become exit codes.

Typer is imported only once a command is chosen, and the command's module only once its arguments have been parsed.
"""

from __future__ import annotations

import contextlib
import io
import pkgutil
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import typer

_BAD_INPUT, _CRASHED, _INTERRUPTED, _BROKEN_PIPE = 2, 70, 130, 141
"""None is a verdict of the gate, as Python's and Typer's own 1 is."""

# Under each task, `MODULE:FUNCTION` in `ranktrace_cli.commands`, and its line in `ranktrace --help`.
# The function `runs` is given a `ranktrace_cli.arguments.RunsArgs`, and so on.
TASKS = {
    "Start here": {
        "demo:demo": "Find and fix a planted flaw, with no data, model or network.",
        "diagnose:diagnose": "Say what is broken in your searches, with no labels.",
        "serve:serve": "Explore runs and traces in a browser, and receive traces.",
    },
    "Trace your pipeline": {
        "integrate:integrate": "Add the decorators to a project, and verify them.",
        "mcp:mcp": "Offer ranktrace to a coding agent.",
        "store:import_": "Store the searches in other instrumentation's OTLP files.",
    },
    "Evaluate and diagnose": {
        "evaluate:evaluate": "Score a pipeline, and each of its operators, on labelled queries.",
        "runs:explain": "Show what each operator did to the documents of one search.",
        "runs:runs": "List runs side by side.",
        "runs:report": "Show one run in full, or export it.",
        "evaluate:validate": "List the mistakes in a dataset or a sweep's config.",
        "evaluate:snapshot": "Record a corpus by content, and find stale judgments.",
    },
    "Ask what if": {
        "replay:replay": "Replay traces with an operator removed or changed.",
        "replay:attribute": "Show what each operator earns.",
        "replay:suggest": "Look for one change that helps, and confirm it.",
    },
    "Gate a release": {
        "compare:compare": "Decide whether a run may replace a baseline.",
        "compare:baseline": "Save a run as one file, to compare with later.",
    },
    "Experiment": {
        "sweep:init": "Write starter configs for a sweep, with sample data.",
        "sweep:sweep": "Compare pipelines on your data, without writing one.",
        "sweep:tradeoffs": "Weigh a sweep's quality against its latency and cost.",
        "models:judge": "Have a language model label the results of runs.",
        "models:answers": "Score generated answers.",
        "models:difficulty": "Predict from its text whether a query will be hard.",
    },
    "Watch production": {
        "traces:traces": "List the newest traces.",
        "traces:health": "Show what each service recorded, sampled out and lost.",
        "traces:queries": "Export a sample of production's queries, to evaluate and label.",
        "traces:sql": "Query the store in SQL.",
    },
    "Look after the store": {
        "store:prune": "Delete old production traces.",
        "store:delete": "Delete traces by id, by document or by run.",
        "store:compact": "Merge the segments of a store in a bucket or a folder.",
        "store:backup": "Copy the store to a file or to segments, even while it is served.",
        "store:export": "Write the SQL views as Parquet files.",
    },
}
_SUBCOMMANDS = {"difficulty": ("train", "report", "predict")}
_EXTRAS = {"integrate": ("libcst",), "mcp": ("mcp", "libcst")}
"""The modules that a command needs from the extra of its name."""


def _name(entry: str) -> str:
    return entry.partition(":")[2].rstrip("_")


COMMANDS = {_name(entry): (entry, line) for entries in TASKS.values() for entry, line in entries.items()}


def application(name: str) -> typer.Typer:
    """The parser of one command."""
    import typer

    from ranktrace_cli.help import Command, Group

    entry, line = COMMANDS[name]
    app = typer.Typer(
        add_completion=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
        rich_markup_mode=None,
        # A traceback's locals would show unredacted queries.
        pretty_exceptions_enable=False,
    )
    if name in _SUBCOMMANDS:
        app.callback(cls=Group, help=line, no_args_is_help=True)(lambda: None)
        for part in _SUBCOMMANDS[name]:
            app.command(part, cls=Command)(_callback(f"{entry}_{part}"))
    else:
        app.command(name, cls=Command)(_callback(entry))
    return app


def _callback(entry: str) -> Callable[..., None]:
    """What Typer reads a command's options from, and calls with their values."""
    from ranktrace_cli import arguments

    name = _name(entry)
    declared = getattr(arguments, name.title().replace("_", "") + "Args")

    def run(**values: object) -> None:
        from ranktrace.internal import InputError, require_extra

        require_extra(name, *_EXTRAS.get(name, ()))
        try:
            pkgutil.resolve_name(f"ranktrace_cli.commands.{entry}")(declared(**values))
        except InputError as error:
            from ranktrace_cli.output import on_store

            if isinstance(db := values.get("db"), str):
                error.args = (on_store(str(error), db),)
            raise

    run.__doc__, run.__signature__ = declared.__doc__, declared.signature()  # type: ignore[attr-defined]
    return run


def _overview() -> str:
    width = max(map(len, COMMANDS))
    lines = ["Usage: ranktrace COMMAND [OPTIONS]", ""]
    lines += ["  Find which operator of a retrieval pipeline earned or lost the metric."]
    for task, entries in TASKS.items():
        lines += ["", f"{task}:", *(f"  {_name(entry):<{width}}  {line}" for entry, line in entries.items())]
    return "\n".join([*lines, "", "See also: ranktrace COMMAND --help, ranktrace --version"])


def _run(name: str = "", *arguments: str) -> None:
    if name in COMMANDS:
        application(name)(list(arguments), prog_name=f"ranktrace {name}")
    elif name in ("", "help", "-h", "--help"):
        # In one write, which `| head` cannot cut off.
        sys.stdout.write(_overview() + "\n")
        sys.exit(0 if name else 2)
    elif name == "--version":
        from ranktrace import __version__

        print(f"ranktrace {__version__}")
        sys.exit(0)
    else:
        import difflib

        from ranktrace.internal import InputError

        close = " or ".join(f"`{each}`" for each in difflib.get_close_matches(name, COMMANDS, n=2))
        if name.startswith("-"):
            raise InputError(f"a command comes before {name}. See `ranktrace --help`.")
        raise InputError(f"no command is named {name!r}. {f'Try {close}.' if close else 'See `ranktrace --help`.'}")


def _use_utf8() -> None:
    """Pipes and files get the same bytes on every system. A terminal keeps its encoding, and escapes the rest."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper) and stream.isatty():
            stream.reconfigure(errors="backslashreplace")
        elif isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace", newline="\n")
    if isinstance(sys.stdin, io.TextIOWrapper) and not sys.stdin.isatty():
        sys.stdin.reconfigure(encoding="utf-8", errors="surrogateescape")


def main() -> None:
    _use_utf8()
    try:
        _run(*sys.argv[1:])
    except SystemExit as ending:
        # Typer ends a command while it handles an exception that has the code. Any other failure was not chosen.
        if ending.code in (None, 0, _BAD_INPUT) or hasattr(ending.__context__, "exit_code"):
            raise
        sys.exit(_BROKEN_PIPE if isinstance(ending.__context__, BrokenPipeError) else _reported(ending))
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
    except BaseException as error:
        sys.exit(_reported(error))


def _reported(error: BaseException) -> int:
    """The exit code, even if there is no memory or no stderr to report with."""
    code = _CRASHED
    with contextlib.suppress(Exception):
        if isinstance(error, MemoryError):
            code, error.__traceback__ = _BAD_INPUT, None  # Its frames hold what filled the memory.
            print("error: the input does not fit in the memory that is free. Use a smaller one.", file=sys.stderr)
            return code
        import traceback

        from ranktrace.internal import InputError
        from ranktrace_cli.output import printable

        if isinstance(error, InputError):
            code = _BAD_INPUT
            print(f"error: {printable(str(error))}", file=sys.stderr)
        else:
            traceback.print_exception(error)
    return code
