"""`ranktrace compare` and `ranktrace baseline`: the release gate."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ranktrace_cli.options import Db, Json
from ranktrace_cli.output import emit, say, table, warn

if TYPE_CHECKING:
    from ranktrace_evaluation.gate.results import Comparison


def compare(
    baseline: Annotated[str, typer.Argument(metavar="BASELINE", help="A run's name or id, or a baseline file.")],
    candidate: Annotated[str, typer.Argument(metavar="CANDIDATE", help="The run that would replace it.")],
    policy: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The checks, in YAML.", show_default="ndcg@10 may fall by 0.02"),
    ] = None,
    fail_on: Annotated[
        list[str] | None,
        typer.Option(metavar="VERDICTS", help="Those that fail the build, or none.", show_default="fail,hold,block"),
    ] = None,
    markdown: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write it for a pull request.")] = None,
    junit: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write it as JUnit XML.")] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write it as one offline page.")] = None,
    db: Db = None,
    json: Json = False,
) -> None:
    """Decide whether a run may replace a baseline, and say why quality moved.

    Exits 0 for PASS, 1 for FAIL, 3 for HOLD (inconclusive) and 4 for BLOCK (missing evidence).
    """

    from ranktrace_evaluation.files import save
    from ranktrace_evaluation.gate import comparison
    from ranktrace_evaluation.gate.report import (
        EXIT_CODES,
        build_verdict,
        comparison_junit,
        comparison_markdown,
        parse_fail_on,
    )

    failing = parse_fail_on(fail_on or None)
    _check_outputs([markdown, junit, html], [Path(baseline), Path(candidate), policy, Path(db) if db else None])
    result = comparison.compare(baseline, candidate, policy=policy, db=db)
    if markdown:
        save(markdown, [comparison_markdown(result)], parents=True)
    if junit:
        save(junit, [comparison_junit(result, failing)], parents=True)
    if html:
        from ranktrace_dashboard.run_page import comparison_html

        save(html, [comparison_html(result)], parents=True)
    if json:
        emit(result)
    else:
        show(result, db)
    for warning in result.warnings:
        warn(warning.replace("\n", " "))
    code = EXIT_CODES[build_verdict(result, failing)]
    if result.verdict != "PASS" and not code:
        warn(f"the verdict is {result.verdict}, which --fail-on lets through.")
    raise typer.Exit(code)


def baseline(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run's name or id.")],
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Such as main.baseline. An older baseline is replaced.")],
    db: Db = None,
    json: Json = False,
) -> None:
    """Save a run as one file, which `compare` takes in its place on any machine."""
    from ranktrace_evaluation.diagnosis.explain import counted
    from ranktrace_evaluation.gate.baseline import save_baseline

    saved = save_baseline(run, file, db=db)
    if json:
        emit(saved)
    else:
        queries = counted(saved.n, "query", "queries")
        say(f"Saved {saved.name} (run {saved.run}, {queries}) as {saved.path}: {max(saved.bytes / 1000, 1):,.0f} kB.")
    if saved.failed:
        warn(f"{saved.failed:,} of its queries failed, which blocks a comparison unless the policy allows failures.")


def _check_outputs(outputs: list[Path | None], inputs: list[Path | None]) -> None:
    from ranktrace.internal import InputError

    taken = {path.resolve() for path in inputs if path and path.is_file()}
    for path in filter(None, outputs):
        if path.resolve() in taken:
            raise InputError(f"{path} is also another of this command's files. Write each report to its own.")
        taken.add(path.resolve())


def show(result: Comparison, db: str | None) -> None:
    from ranktrace_evaluation.gate.report import headline, sections, subtitle

    _line(f"{result.verdict}: {headline(result)}")
    _line(subtitle(result))
    for section in sections(result):
        say()
        if section.title:
            _line(section.title + (":" if section.items or section.rows else "."))
        for item in section.items:
            _line(f"  {item}")
        if section.rows:
            table(section.header, section.rows, section.right)
        if section.note:
            _line(section.note)
    if result.verdict != "PASS" and result.candidate.path is None:
        _example(result, db)


def _example(result: Comparison, db: str | None) -> None:
    worst = next(iter(result.queries), None)
    if result.lost:
        lost = result.lost[0].documents[0]
        say()
        _line(f"For query {lost.query_id} the baseline had {lost.id} at rank {lost.baseline_rank}. {lost.account}")
        what = ["--query", lost.query_id, "--doc", lost.id]
    elif worst and worst.candidate[result.metric] < worst.baseline[result.metric]:
        say()
        what = ["--query", worst.query_id]
    else:
        return
    _line(f"See it: {shlex.join(['ranktrace', 'explain', result.candidate.run, *what, *(['--db', db] if db else [])])}")


def _line(text: str) -> None:
    """A line break in users' text must not start a line of its own, which a CI runner may take for a command."""
    say(text.replace("\n", " "))
