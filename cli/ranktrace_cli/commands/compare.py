"""`ranktrace compare` and `ranktrace baseline`: the release gate."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ranktrace_cli.options import Db, Json
from ranktrace_cli.output import command, emit, say, show_sections, warn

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
    from ranktrace_evaluation.gate import comparison, report

    failing = report.parse_fail_on(fail_on or None)
    _check_outputs([markdown, junit, html], [Path(baseline), Path(candidate), policy, Path(db) if db else None])
    result = comparison.compare(baseline, candidate, policy=policy, db=db)
    if markdown:
        save(markdown, [report.comparison_markdown(result)], parents=True)
    if junit:
        save(junit, [report.comparison_junit(result, failing)], parents=True)
    if html:
        from ranktrace_dashboard.run_page import comparison_html

        save(html, [comparison_html(result)], parents=True)
    if json:
        emit(result)
        for warning in result.warnings:
            warn(warning)
    else:
        show(result, db)
    code = report.EXIT_CODES[report.build_verdict(result, failing)]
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
    from ranktrace_evaluation.formats import queries
    from ranktrace_evaluation.gate.baseline import save_baseline

    saved = save_baseline(run, file, db=db)
    if json:
        emit(saved)
    else:
        size = f"{max(saved.bytes / 1000, 1):,.0f} kB"
        say(f"Saved {saved.name} (run {saved.run}, {queries(saved.n)}) as {saved.path}: {size}.")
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
    from ranktrace_evaluation.sections import Section

    opening = Section(sentences=[f"{result.verdict}: {headline(result)}", subtitle(result)])
    show_sections([opening, *sections(result), Section(sentences=_example(result, db))])


def _example(result: Comparison, db: str | None) -> list[str]:
    if result.verdict == "PASS" or result.candidate.path is not None:
        return []
    explain = "explain", result.candidate.run, "--query"
    if result.lost:
        lost = result.lost[0].documents[0]
        return [
            f"For query {lost.query_id} the baseline had {lost.id} at rank {lost.baseline_rank}. {lost.account}",
            f"See it: {command(*explain, lost.query_id, '--doc', lost.id, db=db)}",
        ]
    fallen = [query for query in result.queries[:1] if query.candidate[result.metric] < query.baseline[result.metric]]
    return [f"See it: {command(*explain, query.query_id, db=db)}" for query in fallen]
