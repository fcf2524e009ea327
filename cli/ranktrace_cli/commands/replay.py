"""`ranktrace replay`, `attribute` and `suggest`: what the results would be with operators removed or changed."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import ranktrace_replay
from ranktrace.internal import InputError
from ranktrace_cli.arguments import AttributeArgs, ReplayArgs, SuggestArgs, WhatIfArgs
from ranktrace_cli.commands.pairs import columns
from ranktrace_cli.output import command, emit, say_workers, show_sections, working
from ranktrace_cli.units import moment
from ranktrace_collector import open_store
from ranktrace_evaluation.run_notes import names_callable, read_note
from ranktrace_evaluation.runs import find_run
from ranktrace_replay import Code, Traffic, report
from ranktrace_replay.change import parse_settings

_SELECTION = ("service", "pipeline", "version", "since", "until", "limit", "metric")
_CODE = ("callable", "queries", "column", "generate")
_OWN = {"replay": ("query",), "attribute": ("by",), "suggest": ("margin",)}


def replay(args: ReplayArgs) -> None:
    with working("replaying") as progress:
        result = ranktrace_replay.replay(
            _source(args),
            without=args.without or (),
            set=parse_settings(args.set or ()),
            metrics=args.metric,
            only=args.query or None,
            live=args.live,
            audit=args.audit,
            code=_code(args, runs_code=args.live or bool(args.audit)),
            ray=args.ray,
            db=args.db,
            progress=progress,
        )
    if args.json:
        emit(result)
    else:
        show_sections(report.replay_sections(result, partial(_live_command, args, result.run)))
        say_workers(result.workers)


def attribute(args: AttributeArgs) -> None:
    with working("attributing") as progress:
        result = ranktrace_replay.attribute(
            _source(args),
            metric=args.metric,
            by=args.by or (),
            live=args.live,
            code=_code(args, runs_code=args.live),
            ray=args.ray,
            db=args.db,
            progress=progress,
        )
    if args.json:
        emit(result)
    else:
        show_sections(report.attribution_sections(result, partial(_live_command, args, result.run)))
        say_workers(result.workers)


def suggest(args: SuggestArgs) -> None:
    with working("searching") as progress:
        result = ranktrace_replay.suggest(
            _source(args),
            metric=args.metric,
            margin=args.margin,
            live=args.live,
            code=_code(args, runs_code=args.live),
            db=args.db,
            progress=progress,
        )
    if args.json:
        emit(result)
    else:
        show_sections(report.suggestions_sections(result, partial(_live_command, args, result.run)))


def _live_command(args: WhatIfArgs, run: str | None, name: str, options: Sequence[str]) -> str:
    """It asks about the same searches, with the same metric and code."""
    words = [*([run] if run else []), *args.given(*_SELECTION, *_CODE, *_OWN[name]), *options]
    if args.callable or (run and _names_its_pipeline(run, args.db)):
        return command(name, *words, db=args.db)
    return f"{command(name, *words, '--callable', 'MODULE:CALLABLE', db=args.db)}  # name your pipeline"


def _names_its_pipeline(run: str, db: str | None) -> bool:
    with open_store(db) as store:
        return names_callable(read_note(find_run(store, run)))


def _source(args: WhatIfArgs) -> str | Traffic:
    since, until = moment(args.since, "--since"), moment(args.until, "--until")
    traffic = Traffic(
        service=args.service, pipeline=args.pipeline, version=args.version, since=since, until=until, limit=args.limit
    )
    if (args.run is None) == (traffic == Traffic()):
        raise InputError("name either a run, or production traces by --service, --pipeline, --version or --since.")
    return traffic if args.run is None else args.run


def _code(args: WhatIfArgs, *, runs_code: bool) -> Code:
    chosen = Code(
        callable=args.callable,
        queries=args.queries,
        columns=columns(args.column) or None,
        generate=args.generate,
        restart=args.restart,
    )
    if chosen != Code() and not runs_code:
        raise InputError(
            "--callable, --queries, --column, --generate and --restart are for running the real code. Add --live."
        )
    return chosen
