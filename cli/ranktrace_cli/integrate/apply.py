"""`diff`, `apply` and `revert`, and the journal that lets an edit be undone."""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
import sys
import time
from collections.abc import Generator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from ranktrace.internal import PROJECT_FOLDER, InputError, atomic, make_folder, private
from ranktrace_cli.integrate import edit as _edit
from ranktrace_cli.integrate import plan_file
from ranktrace_cli.integrate.plan_file import Plan, PlannedFunction, PlannedOperator, digest
from ranktrace_cli.project import Project
from ranktrace_evaluation.datasets.files import reading
from ranktrace_evaluation.formats import counted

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
    """The file's path."""
    unresolved: tuple[str, ...]
    pipelines: tuple[dict[str, object], ...]
    operators: tuple[dict[str, object], ...]
    files: tuple[str, ...]
    diff: str
    """Of the entries that are resolved."""
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Changed:
    summary: str
    files: tuple[str, ...]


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
        diff="".join(_edit.diff(file, *contents) for file, contents in edits.items()),
    )


def apply(project: Project) -> Changed:
    """Edits are always made from the original bytes, so an amended plan replaces the one before it."""
    plan = plan_file.read(project.path(plan_file.FILE))
    if plan.questions:
        asked = "".join(f"\n  {question}" for question in plan.questions)
        raise InputError(f"nothing was changed, since {plan_file.FILE} is unresolved. Settle these there:{asked}")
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


def _edited_since(project: Project, journal: Journal) -> list[str]:
    def untouched(file: str, edit: Edit) -> bool:
        path = source_path(project, file)
        return path.is_file() and digest(_bytes(path)) in (*edit.written, digest(edit.original))

    return [file for file, edit in journal.files.items() if not untouched(file, edit)]


def _refuse_later_edits(project: Project, journal: Journal) -> None:
    if changed := _edited_since(project, journal):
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
        edited = _edit.edit(file, original, entries, plan.service if has_pipeline else None)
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
        raise InputError(f"cannot write {path}: {error.strerror}. {state}. Mend that, and try again.") from None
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
