"""`ranktrace compare` and `ranktrace baseline`: the release gate."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from ranktrace_cli.options import Db, Json
from ranktrace_cli.output import emit, say, warn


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
    from ranktrace_cli.comparison_output import show
    from ranktrace_evaluation import gate
    from ranktrace_evaluation.gate.junit import comparison_junit
    from ranktrace_evaluation.gate.markdown import comparison_markdown
    from ranktrace_evaluation.gate.outcome import EXIT_CODES, build_verdict, parse_fail_on
    from ranktrace_evaluation.saving import save

    failing = parse_fail_on(fail_on or None)
    _check_outputs([markdown, junit, html], [Path(baseline), Path(candidate), policy, Path(db) if db else None])
    result = gate.compare(baseline, candidate, policy=policy, db=db)
    if markdown:
        save(markdown, [comparison_markdown(result)], parents=True)
    if junit:
        save(junit, [comparison_junit(result, failing)], parents=True)
    if html:
        from ranktrace_dashboard.reports import comparison_html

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
    from ranktrace_evaluation.gate import save_baseline
    from ranktrace_evaluation.sentences import counted

    saved = save_baseline(run, file, db=db)
    if json:
        emit(saved)
    else:
        queries = counted(saved.n, "query", "queries")
        say(f"Saved {saved.name} (run {saved.run}, {queries}) as {saved.path}: {max(saved.bytes / 1000, 1):,.0f} kB.")
    if saved.failed:
        warn(f"{saved.failed:,} of its queries failed, which blocks a comparison unless the policy allows failures.")


def _check_outputs(outputs: list[Path | None], inputs: list[Path | None]) -> None:
    from ranktrace._errors import InputError

    taken = {path.resolve() for path in inputs if path and path.is_file()}
    for path in filter(None, outputs):
        if path.resolve() in taken:
            raise InputError(f"{path} is also another of this command's files. Write each report to its own.")
        taken.add(path.resolve())
