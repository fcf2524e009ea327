"""`ranktrace integrate`: add the decorators to a project, check them on real traces, and take them out again."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ranktrace_cli.options import Db, Json
from ranktrace_cli.output import command, emit, show_sections

if TYPE_CHECKING:
    from ranktrace_cli.integrate.apply import Preview
    from ranktrace_cli.integrate.verify import Verification
    from ranktrace_evaluation.sections import Section

_PHASES = ("plan", "diff", "apply", "verify", "revert")
_COLUMNS = ("function", "confidence", "reason")


def integrate(
    path: Annotated[Path, typer.Argument(metavar="PATH", help="The project's folder. Nothing outside it is edited.")],
    phase: Annotated[str, typer.Argument(metavar="[PHASE]", help=f"One of: {', '.join(_PHASES)}.")] = "plan",
    call: Annotated[
        str | None, typer.Option(metavar="MODULE:CALLABLE", help="For plan and verify: run real searches with this.")
    ] = None,
    query: Annotated[list[str] | None, typer.Option(metavar="TEXT", help="A query for --call. Repeatable.")] = None,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="For all of --call, with its import.")] = 300,
    force: Annotated[bool, typer.Option("--force", help="For plan: replace a plan that you have edited.")] = False,
    db: Db = None,
    json: Json = False,
) -> None:
    """Instrument a project: plan the decorators, apply them, verify them on real traces, or revert.

    verify exits 0 if the project is ready, and 1 if not.
    """
    from ranktrace.internal import InputError, require_extra
    from ranktrace_evaluation.sections import Section

    require_extra("integrate", "libcst")
    from ranktrace_cli.integrate import apply, plan
    from ranktrace_cli.integrate.probe import Probe
    from ranktrace_cli.project import Project

    if phase not in _PHASES or (str(path) in _PHASES and not path.is_dir()):
        raise InputError(f"give the folder and then one of {', '.join(_PHASES)}, as in `ranktrace integrate . apply`.")
    project, probe = Project.at(path), Probe.of(call, query or (), timeout)
    if (probe and phase not in ("plan", "verify")) or (force and phase != "plan"):
        raise InputError(f"{phase} takes no {'--force' if force else '--call'}. Leave it out.")
    if phase == "verify":
        from ranktrace_cli.integrate.verify import verify

        verified = verify(project, probe, db)
        emit(verified) if json else show_sections(_verification(verified))
        raise typer.Exit(0 if verified.ready else 1)
    if phase in ("plan", "diff"):
        preview = plan.plan(project, probe, force=force) if phase == "plan" else apply.preview(project)
        emit(preview) if json else show_sections(_preview(preview, path))
    else:
        changed = apply.apply(project) if phase == "apply" else apply.revert(project)
        then = [f"Run some searches, then: {_command(path, 'verify')}"] if phase == "apply" else []
        emit(changed) if json else show_sections([Section("", [changed.summary], changed.files, notes=then)])


def _command(path: Path, phase: str) -> str:
    return command("integrate", str(path), phase, db=None)


def _preview(result: Preview, path: Path) -> Iterator[Section]:
    from ranktrace_evaluation.sections import Section, Table

    rows = [
        (str(e["name"]), str(e.get("kind", "pipeline") or "?"), *(str(e[key] or "") for key in _COLUMNS))
        for e in (*result.pipelines, *result.operators)
    ]
    yield Section(sentences=[result.summary])
    yield Section(table=Table(("name", "kind", *_COLUMNS), rows))
    yield Section(sentences=result.diff.expandtabs(4).rstrip("\n").split("\n") if result.diff else ())
    yield Section("Unresolved", items=result.unresolved)
    yield Section("Notes", items=result.notes)
    action = "Settle those in" if result.unresolved else "Review"
    yield Section(sentences=[f"{action} {result.plan}, then: {_command(path, 'apply')}"])


def _verification(result: Verification) -> Iterator[Section]:
    from ranktrace_evaluation.formats import number
    from ranktrace_evaluation.sections import Section, Table

    yield Section(sentences=[result.summary])
    yield Section("To mend", items=result.problems)
    rows = [
        (
            each.name,
            each.kind,
            number(each.connected),
            ", ".join(f"{count:,} {label}" for label, count in each.offline.items()) or "-",
            "yes" if each.live else "no",
        )
        for each in result.operators
    ]
    yield Section(table=Table(("operator", "kind", "connected in", "replay without it: offline", "live"), rows, [2]))
    seen = [each for each in result.operators if each.connected]
    yield Section("Not exact offline", items=[f"{e.name}: {e.offline_reason}" for e in seen if e.offline_reason])
    yield Section("Not removable live", items=[f"{e.name}: {e.live_reason}" for e in seen if e.live_reason])
    yield Section("Untraced code changes the list. Make it a function, and add that to the plan", items=result.untraced)
    hints = [
        line
        for hint in result.hints
        for line in (f"{hint.operator}: rule: {hint.rule.removeprefix('rule=')}", f"  Use it only if {hint.promise}.")
    ]
    yield Section("These rules reproduce every recorded call. Put them in the plan, and apply it again", items=hints)
    yield Section("Notes", items=result.notes)
    if result.example:
        yield Section(sentences=[f"See one: {command('explain', '--trace', result.example, db=result.db or 'URL')}"])
