"""`ranktrace integrate`: add the decorators to a project, check them on real traces, and take them out again."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import typer

from ranktrace.internal import InputError
from ranktrace_cli.arguments import PHASES, IntegrateArgs
from ranktrace_cli.integrate import apply, plan
from ranktrace_cli.integrate.apply import Preview
from ranktrace_cli.integrate.probe import Probe
from ranktrace_cli.integrate.verify import Verification, verify
from ranktrace_cli.output import command, emit, show_sections
from ranktrace_cli.project import Project
from ranktrace_evaluation.formats import number
from ranktrace_evaluation.sections import Section, Table

_COLUMNS = ("function", "confidence", "reason")


def integrate(args: IntegrateArgs) -> None:
    if args.phase not in PHASES or (str(args.path) in PHASES and not args.path.is_dir()):
        raise InputError(f"give the folder and then one of {', '.join(PHASES)}, as in `ranktrace integrate . apply`.")
    project, probe = Project.at(args.path), Probe.of(args.call, args.query or (), args.timeout)
    if (probe and args.phase not in ("plan", "verify")) or (args.force and args.phase != "plan"):
        raise InputError(f"{args.phase} takes no {'--force' if args.force else '--call'}. Leave it out.")
    if args.phase == "verify":
        verified = verify(project, probe, args.db)
        emit(verified) if args.json else show_sections(_verification(verified))
        raise typer.Exit(0 if verified.ready else 1)
    if args.phase in ("plan", "diff"):
        preview = plan.plan(project, probe, force=args.force) if args.phase == "plan" else apply.preview(project)
        emit(preview) if args.json else show_sections(_preview(preview, args.path))
    else:
        changed = apply.apply(project) if args.phase == "apply" else apply.revert(project)
        then = [f"Run some searches, then: {_command(args.path, 'verify')}"] if args.phase == "apply" else []
        emit(changed) if args.json else show_sections([Section("", [changed.summary], changed.files, notes=then)])


def _command(path: Path, phase: str) -> str:
    return command("integrate", str(path), phase, db=None)


def _preview(result: Preview, path: Path) -> Iterator[Section]:
    rows = [
        (str(e["name"]), str(e.get("kind", "pipeline") or "?"), *(str(e[key] or "") for key in _COLUMNS))
        for e in (*result.pipelines, *result.operators)
    ]
    yield Section(sentences=[result.summary])
    yield Section(table=Table(("name", "kind", *_COLUMNS), rows))
    yield Section(sentences=result.diff.expandtabs(4).rstrip("\n").split("\n") if result.diff else ())
    yield Section("Unresolved", items=result.unresolved)
    yield Section("Notes", items=result.notes)
    action = "Resolve those in" if result.unresolved else "Review"
    yield Section(sentences=[f"{action} {result.plan}, then: {_command(path, 'apply')}"])


def _verification(result: Verification) -> Iterator[Section]:
    yield Section(sentences=[result.summary])
    yield Section("To fix", items=result.problems)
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
    yield Section("These rules fit every recorded call. Put them in the plan, and apply it again", items=hints)
    yield Section("Notes", items=result.notes)
    if result.example:
        yield Section(sentences=[f"See one: {command('explain', '--trace', result.example, db=result.db or 'URL')}"])
