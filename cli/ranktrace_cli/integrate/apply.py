"""`diff`, `apply` and `revert`: adding the decorators to files, every other byte unchanged, and undoing that."""

from __future__ import annotations

import ast
import contextlib
import difflib
import importlib.util
import json
import os
import re
import shutil
import stat
import sys
import time
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import libcst as cst
from pydantic import BaseModel, ConfigDict, ValidationError

from ranktrace import rules
from ranktrace.internal import PROJECT_FOLDER, InputError, atomic, make_folder, private
from ranktrace_cli.integrate import plan_file
from ranktrace_cli.integrate.plan_file import Plan, PlannedFunction, PlannedOperator, build_rule, digest
from ranktrace_cli.integrate.scan import Function, Module, parse
from ranktrace_cli.project import Project
from ranktrace_evaluation.datasets.files import reading
from ranktrace_evaluation.formats import counted

_WRAPPER = re.compile(r"cache|memoi[sz]e|retry|backoff|jit$", re.IGNORECASE)
"""Decorators to go above: a cache hit is still a call, and a retried call is one call."""
_REGISTERS = re.compile(r"\.(get|post|put|patch|delete|route|api_route|websocket|task|command|register)$|tool$")


def edit(file: str, content: bytes, entries: Sequence[PlannedFunction], service: str | None) -> bytes:
    source = parse(file, content)
    alias = _alias(source)
    wanted = {entry.qualname: _decorator(entry, alias) for entry in entries if _needs_decorator(entry, source)}
    if not wanted and service is None:
        return content
    try:
        module = cst.parse_module(content)
    except cst.ParserSyntaxError as error:
        raise InputError(f"{file} cannot be edited: {error.message}. Upgrade libcst, or decorate it by hand.") from None
    if module.bytes != content:
        raise InputError(f"{file} has layout that an edit would not keep. Run a formatter on it, and plan again.")
    module = module.visit(_AddDecorators(wanted))
    try:
        edited = _with_preamble(module, alias, service).bytes
    except UnicodeEncodeError as error:
        odd = error.object[error.start : error.end]
        raise InputError(f"{file} is in {module.encoding}, which has no {odd!r}. Change that in the plan.") from None
    parse(file, edited)
    return edited


def diff(file: str, before: bytes, after: bytes) -> str:
    old, new = (importlib.util.decode_source(content).removesuffix("\n").split("\n") for content in (before, after))
    return "".join(f"{line}\n" for line in difflib.unified_diff(old, new, f"a/{file}", f"b/{file}", n=2, lineterm=""))


def _needs_decorator(entry: PlannedFunction, source: Module) -> bool:
    function = source.functions.get(entry.qualname)
    if function is None:
        has = ", ".join(list(source.functions)[:30]) or "none"
        raise InputError(f"{entry.file} has no function {entry.qualname}. Correct the plan; the file has: {has}.")
    if isinstance(entry, PlannedOperator) and entry.rule:
        _check_arguments(entry.rule, function)
    if function.declared is None:
        return True
    planned = (entry.kind if isinstance(entry, PlannedOperator) else "pipeline", entry.name)
    if planned != function.declared or entry.candidates or (isinstance(entry, PlannedOperator) and entry.rule):
        raise InputError(
            f"{entry.function} already has a ranktrace decorator, which is never rewritten. Change that by hand, and "
            "give the plan's entry only its kind and name."
        )
    return False


def _check_arguments(rule: str, function: Function) -> None:
    unknown = set(rules.arguments_of(build_rule(rule)).values()).difference(function.parameters)
    if unknown and function.node.args.kwarg is None:
        has = ", ".join(function.parameters) or "none"
        raise InputError(f"the rule of {function.key} reads the argument {min(unknown)!r}. Name one it has: {has}.")


def _alias(source: Module) -> str:
    """A name for the package that means nothing else in this file."""
    ours = {name for name, target in source.imports.items() if target == "ranktrace"}
    taken = set(source.imports) - ours
    for node in ast.walk(source.tree):
        match node:
            case ast.Name(name, context) if name not in ours or not isinstance(context, ast.Load):
                taken.add(name)
            case ast.arg(name) | ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                taken.add(name)
    return next(name for name in (*sorted(ours), "rt", "ranktrace", "_ranktrace") if name not in taken)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _decorator(entry: PlannedFunction, alias: str) -> str:
    arguments = []
    if entry.name != entry.qualname.rpartition(".")[2]:
        arguments.append(f"name={_quoted(entry.name)}")
    if entry.candidates:
        arguments.append(f"candidates={_bare(entry.candidates)}")
    if not isinstance(entry, PlannedOperator):
        return f"{alias}.pipeline({', '.join(arguments)})" if arguments else f"{alias}.pipeline"
    if entry.rule:
        arguments.append("rule=" + re.sub(r"\brt\.", f"{alias}.", _bare(entry.rule)))
    if entry.required:
        arguments.append("required=True")
    return f"{alias}.operator({', '.join([_quoted(str(entry.kind)), *arguments])})"


def _bare(code: str) -> str:
    """Without a comment after it, which would swallow the decorator's closing bracket."""
    code = code.strip()
    return ast.get_source_segment(code, ast.parse(code, mode="eval").body) or code


class _AddDecorators(cst.CSTTransformer):
    def __init__(self, wanted: dict[str, str]) -> None:
        self._wanted = wanted
        self._scope: list[str] = []

    def visit_ClassDef(self, node: cst.ClassDef) -> None:
        self._scope.append(node.name.value)

    def leave_ClassDef(self, original_node: cst.ClassDef, updated_node: cst.ClassDef) -> cst.ClassDef:
        self._scope.pop()
        return updated_node

    def visit_FunctionDef(self, node: cst.FunctionDef) -> None:
        self._scope.append(node.name.value)

    def leave_FunctionDef(self, original_node: cst.FunctionDef, updated_node: cst.FunctionDef) -> cst.FunctionDef:
        source = self._wanted.get(".".join(self._scope))
        self._scope.pop()
        decorators = list(updated_node.decorators)
        names = [cst.Module([]).code_for_node(each.decorator).partition("(")[0] for each in decorators]
        if source is None or any(name.endswith("overload") for name in names):
            return updated_node
        # A route keeps the function that it was handed, so ours must be below it.
        floor = max((at + 1 for at, name in enumerate(names) if _REGISTERS.search(name)), default=0)
        place = next((at for at in range(floor, len(names)) if _WRAPPER.search(names[at])), len(names))
        decorators.insert(place, cst.Decorator(cst.parse_expression(source)))
        return updated_node.with_changes(decorators=decorators)


def _with_preamble(module: cst.Module, alias: str, service: str | None) -> cst.Module:
    body = list(module.body)
    start = int(module.get_docstring() is not None)
    # Imports may follow other statements, such as a change to sys.path, but ours must precede every definition.
    head = next((at for at, statement in enumerate(body) if _defines(statement)), len(body))
    imports = [at for at in range(start, head) if _imports(body[at])]
    end = imports[-1] + 1 if imports else start
    wanted = "import ranktrace" + ("" if alias == "ranktrace" else f" as {alias}")
    present = any(module.code_for_node(body[at].body[0]) == wanted for at in imports)  # type: ignore[index]
    lines = [] if present else [wanted]
    if service is not None:
        lines.append(f"{alias}.configure(service={_quoted(service)})")
    gap = [cst.EmptyLine()]
    added = [
        cst.parse_statement(line).with_changes(leading_lines=gap if end or at else []) for at, line in enumerate(lines)
    ]
    if added and end < len(body) and not body[end].leading_lines:
        body[end] = body[end].with_changes(leading_lines=gap * (1 + _defines(body[end])))
    return module.with_changes(body=[*body[:end], *added, *body[end:]])


def _imports(statement: cst.BaseStatement) -> bool:
    return isinstance(statement, cst.SimpleStatementLine) and isinstance(statement.body[0], cst.Import | cst.ImportFrom)


def _defines(node: cst.CSTNode) -> bool:
    if isinstance(node, cst.FunctionDef | cst.ClassDef):
        return True
    return not isinstance(node, cst.SimpleStatementLine | cst.BaseExpression) and any(map(_defines, node.children))


JOURNAL = ".ranktrace/integration.json"
_StagedWrite = Generator[None, None, None]


class Edit(BaseModel):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    original: bytes
    written: list[str]
    """SHA-256s of what `apply` put there: the latest first, then the one it replaced, which a crash may leave."""


class Journal(BaseModel):
    version: Literal[1]
    applied_ms: int
    plan: Plan
    files: dict[str, Edit]


@dataclass(frozen=True)
class Preview:
    summary: str
    plan: str
    """The path of the plan's file."""
    unresolved: tuple[str, ...]
    """The questions that you must settle in the plan before it can be applied."""
    pipelines: tuple[dict[str, object], ...]
    """The plan's pipelines, with the keys that docs/integrations.md#make-a-plan describes."""
    operators: tuple[dict[str, object], ...]
    """The plan's operators, likewise."""
    files: tuple[str, ...]
    """The files that applying it would edit."""
    diff: str
    """The edits as a unified diff, without those of unresolved entries."""
    notes: tuple[str, ...] = ()
    """Remarks on the plan, as sentences."""


@dataclass(frozen=True)
class Changed:
    summary: str
    files: tuple[str, ...]
    """The files that were edited or restored."""


def read_journal(project: Project) -> Journal | None:
    path = project.path(JOURNAL)
    if not path.exists():
        return None
    try:
        return Journal.model_validate_json(_bytes(path))
    except ValidationError:
        raise InputError(
            f"{path} is damaged, or from a newer ranktrace. Upgrade, or delete it and undo the edits by hand."
        ) from None


def source_path(project: Project, file: str) -> Path:
    path = project.path(file)
    if not project.owns(path):
        raise InputError(f"{file} belongs to an installed package. Name only your own code in the plan.")
    if path.suffix != ".py" or path.relative_to(project.root).as_posix() != file:
        raise InputError(f"{file} is a link, or not a plain path. Write {path.relative_to(project.root)} in the plan.")
    return path


def preview(project: Project) -> Preview:
    path = project.path(plan_file.FILE)
    plan = plan_file.read(path)
    edits = _edits(project, plan, read_journal(project))
    found = f"{counted(len(plan.operators), 'operator')} in {counted(len(plan.pipelines), 'pipeline')}"
    state = f"{len(plan.questions)} unresolved" if plan.questions else "nothing unresolved"
    return Preview(
        summary=f"The plan has {found}, with {state}. Applying it edits {counted(len(edits), 'file')}.",
        plan=str(path),
        unresolved=plan.questions,
        pipelines=tuple(entry.model_dump() for entry in plan.pipelines),
        operators=tuple(entry.model_dump() for entry in plan.operators),
        files=tuple(edits),
        diff="".join(diff(file, *contents) for file, contents in edits.items()),
    )


def apply(project: Project) -> Changed:
    """Edits are always made from the original bytes, so an amended plan replaces the one before it."""
    plan = plan_file.read(project.path(plan_file.FILE))
    if plan.questions:
        asked = "".join(f"\n  {question}" for question in plan.questions)
        raise InputError(f"nothing was changed, since {plan_file.FILE} is unresolved. Resolve these there:{asked}")
    journal = read_journal(project)
    edits = _edits(project, plan, journal)
    earlier = {file: edit.original for file, edit in journal.files.items()} if journal else {}
    wanted = earlier | {file: edited for file, (_, edited) in edits.items()}
    now = {file: _bytes(source_path(project, file)) for file in wanted}
    writes = {file: content for file, content in wanted.items() if content != now[file]}
    if journal and not writes and journal.plan == plan:
        return Changed("The plan is already applied. Nothing was changed.", ())
    originals = earlier | {file: original for file, (original, _) in edits.items()}
    record = Journal(
        version=1,
        applied_ms=journal.applied_ms if journal and not writes else time.time_ns() // 10**6,
        plan=plan,
        files={
            file: Edit(original=original, written=[digest(wanted[file]), digest(now[file])])
            for file, original in originals.items()
            if file in edits or file in writes
        },
    )
    sources = {source_path(project, file): content for file, content in writes.items()}
    replace_all({project.path(JOURNAL): record.model_dump_json().encode(), **sources})
    return Changed(f"Edited {counted(len(writes), 'file')}.", tuple(writes))


def revert(project: Project) -> Changed:
    journal = read_journal(project)
    if journal is None:
        return Changed("No plan is applied here. Nothing was changed.", ())
    _refuse_later_edits(project, journal)
    paths = {file: source_path(project, file) for file in journal.files}
    restored = {file: edit.original for file, edit in journal.files.items() if _bytes(paths[file]) != edit.original}
    replace_all({**{paths[file]: content for file, content in restored.items()}, project.path(JOURNAL): None})
    return Changed(f"Restored {counted(len(restored), 'file')}.", tuple(restored))


def _refuse_later_edits(project: Project, journal: Journal) -> None:
    def untouched(file: str, edit: Edit) -> bool:
        path = source_path(project, file)
        return path.is_file() and digest(_bytes(path)) in (*edit.written, digest(edit.original))

    if changed := [file for file, edit in journal.files.items() if not untouched(file, edit)]:
        raise InputError(
            f"{', '.join(changed)} changed after the plan was applied, and those changes would be lost. Nothing was "
            f"changed. Undo them first; or edit the decorators by hand, and delete {JOURNAL} to start afresh."
        )


def _edits(project: Project, plan: Plan, journal: Journal | None) -> dict[str, tuple[bytes, bytes]]:
    """Each file that the plan changes: as it was before any plan, and as it will be."""
    if journal:
        _refuse_later_edits(project, journal)
    by_file: dict[str, list[PlannedFunction]] = {}
    for entry in plan.entries:
        by_file.setdefault(entry.file, []).extend([] if entry.question else [entry])
    edits = {}
    for file, entries in sorted(by_file.items()):
        path = source_path(project, file)
        original = journal.files[file].original if journal and file in journal.files else _bytes(path)
        if plan.files.get(file, digest(original)) != digest(original):
            raise InputError(
                f"{file} has changed since the plan was made. Plan again; or, if its entries still hold, delete the "
                "file's line under `files`."
            )
        has_pipeline = not all(isinstance(entry, PlannedOperator) for entry in entries)
        edited = edit(file, original, entries, plan.service if has_pipeline else None)
        if edited != original:
            edits[file] = original, edited
    return edits


def _bytes(path: Path) -> bytes:
    with reading(path):
        return path.read_bytes()


def replace_all(contents: Mapping[Path, bytes | None]) -> None:
    """Give each file its content, in order; None deletes it. Modes and owners stay, and a new file is private.

    Both the new and the old contents are on disk before anything is renamed, so undoing needs no space. Ranktrace's
    own folder goes if nothing is left in it.
    """
    writes: list[_StagedWrite] = []
    moves: list[tuple[Path, _StagedWrite, _StagedWrite]] = []
    begun = 0
    path = None
    try:
        for path, content in contents.items():
            old, new = _staged(path, path.read_bytes() if path.exists() else None), _staged(path, content)
            writes += old, new
            next(old)
            next(new)
            moves.append((path, new, old))
        for path, new, _ in moves:  # noqa: B007 (the error names the path)
            next(new, None)
            begun += 1
    except BaseException as error:
        stuck = []
        # An interrupt may fall between a rename and its count.
        for written, _, old in reversed(moves[: begun + (not isinstance(error, OSError))]):
            try:
                next(old, None)
            except OSError:
                # The journal comes first, and must outlast any file that is still edited.
                stuck.append(written)
                break
        if not isinstance(error, OSError):
            raise
        state = f"{stuck[0]} could not be put back; run `revert`" if stuck else "Nothing was changed"
        raise InputError(f"cannot write {path}: {error.strerror}. {state}. Fix that, and try again.") from None
    finally:
        for write in writes:
            with contextlib.suppress(OSError):
                write.close()
        for folder in {path.parent for path in contents if path.parent.name == PROJECT_FOLDER}:
            with contextlib.suppress(OSError):
                if os.listdir(folder) == [".gitignore"]:
                    shutil.rmtree(folder)


def _staged(path: Path, content: bytes | None) -> _StagedWrite:
    """Its first step writes a draft, and its second puts that in place. Closing it between the two leaves nothing."""
    if content is None:
        yield
        path.unlink(missing_ok=True)
        return
    make_folder(path.parent)
    with atomic(path) as draft:
        with open(draft, "xb", opener=private) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            status = path.stat()
            if sys.platform != "win32":
                with contextlib.suppress(PermissionError):
                    os.chown(draft, status.st_uid, status.st_gid)
            draft.chmod(stat.S_IMODE(status.st_mode))
        yield
