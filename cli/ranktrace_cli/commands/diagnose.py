"""`ranktrace diagnose`: what is broken, with no labels."""

from __future__ import annotations

from functools import partial

import typer

from ranktrace_cli.arguments import DiagnoseArgs
from ranktrace_cli.output import command, emit, say_workers, show_sections
from ranktrace_cli.units import moment
from ranktrace_evaluation import diagnoser
from ranktrace_evaluation.findings.text import sections


def diagnose(args: DiagnoseArgs) -> None:
    result = diagnoser.diagnose(
        args.run,
        service=args.service,
        pipeline=args.pipeline,
        version=args.version,
        since=moment(args.since, "--since"),
        until=moment(args.until, "--until"),
        accept=args.accept or (),
        unaccept=args.unaccept or (),
        ray=args.ray,
        db=args.db,
    )
    if args.json:
        emit(result)
    else:
        show_sections(sections(result, partial(command, db=args.db)))
        say_workers(result.workers)
    raise typer.Exit(1 if result.faults else 0)
