"""`ranktrace compare` and `ranktrace baseline`: the release gate."""

from __future__ import annotations

from pathlib import Path

import typer

from ranktrace.internal import InputError
from ranktrace_cli.arguments import BaselineArgs, CompareArgs
from ranktrace_cli.output import command, emit, say, show_sections, warn
from ranktrace_evaluation.files import save
from ranktrace_evaluation.formats import queries
from ranktrace_evaluation.gate import comparison, report
from ranktrace_evaluation.gate.baseline import save_baseline
from ranktrace_evaluation.gate.results import Comparison
from ranktrace_evaluation.sections import Section


def compare(args: CompareArgs) -> None:
    failing = report.parse_fail_on(args.fail_on or None)
    _check_outputs(
        [args.markdown, args.junit, args.html],
        [Path(args.baseline), Path(args.candidate), args.policy, Path(args.db) if args.db else None],
    )
    result = comparison.compare(args.baseline, args.candidate, policy=args.policy, db=args.db)
    if args.markdown:
        save(args.markdown, [report.comparison_markdown(result)], parents=True)
    if args.junit:
        save(args.junit, [report.comparison_junit(result, failing)], parents=True)
    if args.html:
        from ranktrace_dashboard.run_page import comparison_html

        save(args.html, [comparison_html(result)], parents=True)
    if args.json:
        emit(result)
        for warning in result.warnings:
            warn(warning)
    else:
        show(result, args.db)
    code = report.EXIT_CODES[report.build_verdict(result, failing)]
    if result.verdict != "PASS" and not code:
        warn(f"the verdict is {result.verdict}, which --fail-on lets through.")
    raise typer.Exit(code)


def baseline(args: BaselineArgs) -> None:
    saved = save_baseline(args.run, args.file, db=args.db)
    if args.json:
        emit(saved)
    else:
        size = f"{max(saved.bytes / 1000, 1):,.0f} kB"
        say(f"Saved {saved.name} (run {saved.run}, {queries(saved.n)}) as {saved.path}: {size}.")
    if saved.failed:
        warn(f"{saved.failed:,} of its queries failed, which blocks a comparison unless the policy allows failures.")


def _check_outputs(outputs: list[Path | None], inputs: list[Path | None]) -> None:
    taken = {path.resolve() for path in inputs if path and path.is_file()}
    for path in filter(None, outputs):
        if path.resolve() in taken:
            raise InputError(f"{path} is also another of this command's files. Write each report to its own.")
        taken.add(path.resolve())


def show(result: Comparison, db: str | None) -> None:
    opening = Section(sentences=[f"{result.verdict}: {report.headline(result)}", report.subtitle(result)])
    show_sections([opening, *report.sections(result), Section(sentences=_example(result, db))])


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
