"""What the commands that can run on Ray share."""

from typing import Annotated

import typer

from ranktrace_cli.output import say

Ray = Annotated[
    str | None, typer.Option("--ray", metavar="ADDRESS|local", help="Share the work among a Ray cluster's workers.")
]


def say_workers(workers: int | None, *, timed: bool = False) -> None:
    if workers:
        times = ", and was timed there" if timed else ""
        say(f"\nRan on {workers:,} Ray {'worker' if workers == 1 else 'workers'}{times}.")
