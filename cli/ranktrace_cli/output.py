"""Writing to the terminal. Results go to stdout, progress and warnings to stderr; users' text stays text."""

from __future__ import annotations

import contextlib
import re
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence

from ranktrace_dashboard.strict_json import dumps
from ranktrace_evaluation.formats import counted
from ranktrace_evaluation.sections import Section

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_QUOTED = re.compile(r"`ranktrace (traces|runs)`")


def printable(text: str) -> str:
    """Control characters in a query or an id must not drive the terminal."""
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def say(text: str = "") -> None:
    print(printable(text))


def warn(text: str) -> None:
    """On one line, as in `show_sections`."""
    print("warning:", printable(text).replace("\n", " "), file=sys.stderr)


def emit(result: object) -> None:
    """Print a dataclass or mapping as strict JSON."""
    print(dumps(result))


def table(header: Sequence[str], rows: Iterable[Sequence[str]], right: Iterable[int] = ()) -> None:
    """Aligned columns, one line a row, never cut or wrapped. `right` lists the columns of numbers."""
    from rich.cells import cell_len

    lines = [[printable(cell).replace("\n", " ") for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    numbers = set(right)
    for line in lines:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)]
        print("  ".join(gaps[i] + cell if i in numbers else cell + gaps[i] for i, cell in enumerate(line)).rstrip())


def show_sections(sections: Iterable[Section]) -> None:
    """With a blank line between them.

    A line break in users' text must not start a line of its own, which a CI runner may take for a command.
    """
    first = True
    for section in sections:
        if section.has_body:
            if not first:
                say()
            first = False
            title = [f"{section.title}:"] if section.title else []
            for line in (*title, *section.sentences, *(f"  {item}" for item in section.items)):
                say(line.replace("\n", " "))
            if section.table and section.table.rows:
                table(section.table.header, section.table.rows, section.table.right)
            for note in section.notes:
                say(note.replace("\n", " "))
        # Where both streams go to one pipe, a warning follows what it is about.
        sys.stdout.flush()
        for warning in section.warnings:
            warn(warning)


def say_workers(workers: int | None, *, timed: bool = False) -> None:
    if workers:
        times = ", and was timed there" if timed else ""
        say(f"\nRan on {counted(workers, 'Ray worker')}{times}.")


def command(*words: str, db: str | None) -> str:
    """A command for the user to run next, on the same store."""
    return shlex.join(["ranktrace", *words, *(["--db", db] if db else [])])


def on_store(message: str, db: str | None) -> str:
    """The layers below quote whole commands in their errors, but do not know how the store was named."""
    return _QUOTED.sub(lambda found: f"`{command(found[1], db=db)}`", message)


@contextlib.contextmanager
def working(description: str) -> Iterator[Callable[[int, int], None]]:
    """Show a progress bar, fed `(done, total)`. Whatever users' code prints meanwhile goes to stderr."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    console = Console(stderr=True)
    columns = (description, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    bar = Progress(*columns, console=console, transient=True)
    with contextlib.redirect_stdout(sys.stderr), bar if console.is_terminal else contextlib.nullcontext():
        task = bar.add_task(description, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
