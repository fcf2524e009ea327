"""`ranktrace integrate`: add the decorators to a project, check them on real traces, and take them out again."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ranktrace_cli.commands.replay import section
from ranktrace_cli.options import Db, Json
from ranktrace_cli.output import emit, say, table

if TYPE_CHECKING:
    from ranktrace_cli.integrate.apply import Changed, Preview
    from ranktrace_cli.integrate.verify import Verification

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

    require_extra("integrate", "libcst")
    from ranktrace_cli.integrate import apply, plan
    from ranktrace_cli.integrate.probe import Probe
    from ranktrace_cli.project import Project

    if phase not in _PHASES or (str(path) in _PHASES and not path.is_dir()):
        raise InputError(f"give the folder and then one of {', '.join(_PHASES)}, as in `ranktrace integrate . apply`.")
    project, trial = Project.at(path), Probe.of(call, query or (), timeout)
    if (trial and phase not in ("plan", "verify")) or (force and phase != "plan"):
        raise InputError(f"{phase} takes no {'--force' if force else '--call'}. Leave it out.")
    if phase == "verify":
        from ranktrace_cli.integrate.verify import verify

        verified = verify(project, trial, db)
        emit(verified) if json else _show_verification(verified)
        raise typer.Exit(0 if verified.ready else 1)
    if phase in ("plan", "diff"):
        preview = plan.plan(project, trial, force=force) if phase == "plan" else apply.preview(project)
        emit(preview) if json else _show_preview(preview, path)
    else:
        changed = apply.apply(project) if phase == "apply" else apply.revert(project)
        emit(changed) if json else _show_changed(changed, path if phase == "apply" else None)


def _command(path: Path, phase: str) -> str:
    return f"ranktrace integrate {shlex.quote(str(path))} {phase}"


def _show_preview(result: Preview, path: Path) -> None:
    say(result.summary)
    rows = [
        (str(e["name"]), str(e.get("kind", "pipeline") or "?"), *(str(e[key] or "") for key in _COLUMNS))
        for e in (*result.pipelines, *result.operators)
    ]
    if rows:
        say()
        table(("name", "kind", *_COLUMNS), rows)
    if result.diff:
        say()
        say(result.diff.expandtabs(4).rstrip("\n"))
    section("Unresolved:", result.unresolved)
    section("Notes:", result.notes)
    say()
    say(f"{'Settle those in' if result.unresolved else 'Review'} {result.plan}, then: {_command(path, 'apply')}")


def _show_changed(result: Changed, path: Path | None) -> None:
    say(result.summary)
    for file in result.files:
        say(f"  {file}")
    if path is not None:
        say(f"Run some searches, then: {_command(path, 'verify')}")


def _show_verification(result: Verification) -> None:
    say(result.summary)
    section("To mend:", result.problems)
    if result.operators:
        say()
        rows = [
            (
                each.name,
                each.kind,
                f"{each.connected:,}",
                ", ".join(f"{count:,} {label}" for label, count in each.offline.items()) or "-",
                "yes" if each.live else "no",
            )
            for each in result.operators
        ]
        table(("operator", "kind", "connected in", "replay without it: offline", "live"), rows, right=[2])
    connected = [each for each in result.operators if each.connected]
    section("Not exact offline:", (f"{each.name}: {each.offline_reason}" for each in connected if each.offline_reason))
    section("Not removable live:", (f"{each.name}: {each.live_reason}" for each in connected if each.live_reason))
    section("Untraced code changes the list. Make it a function, and add that to the plan:", result.untraced)
    section(
        "These rules reproduce every recorded call. Put them in the plan, and apply it again:",
        (f"{h.operator}: rule: {h.rule.removeprefix('rule=')}\n    Use it only if {h.promise}." for h in result.hints),
    )
    section("Notes:", result.notes)
    if result.example:
        say()
        say(f"See one: ranktrace explain --trace {result.example} --db {shlex.quote(result.db or 'URL')}")
