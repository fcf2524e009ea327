"""Replacing several files, all or none."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
import stat
import sys
from collections.abc import Mapping
from pathlib import Path

from ranktrace._errors import InputError
from ranktrace._files import PROJECT_FOLDER, make_folder, private


def replace_all(contents: Mapping[Path, bytes | None]) -> None:
    """Give each file its content, in order; None deletes it. Modes and owners stay, and a new file is private.

    Both the new and the old contents are on disk before anything is renamed, so undoing needs no space. Ranktrace's
    own folder goes if nothing is left in it.
    """
    drafts: list[Path] = []
    moves: list[tuple[Path, Path | None, Path | None]] = []
    begun = 0
    path = None
    try:
        for path, content in contents.items():
            old = _draft(path, path.read_bytes(), drafts) if path.exists() else None
            moves.append((path, None if content is None else _draft(path, content, drafts), old))
        for path, new, _ in moves:
            _put(new, path)
            begun += 1
    except BaseException as error:
        stuck = []
        # An interrupt may fall between a rename and its count.
        for written, _, old in reversed(moves[: begun + (not isinstance(error, OSError))]):
            try:
                _put(old, written)
            except OSError:
                # The journal comes first, and must outlast any file that is still edited.
                stuck.append(written)
                break
        if not isinstance(error, OSError):
            raise
        state = f"{stuck[0]} could not be put back; run `revert`" if stuck else "Nothing was changed"
        raise InputError(f"cannot write {path}: {error.strerror}. {state}. Mend that, and try again.") from None
    finally:
        for draft in drafts:
            with contextlib.suppress(OSError):
                draft.unlink()
        for folder in {path.parent for path in contents if path.parent.name == PROJECT_FOLDER}:
            with contextlib.suppress(OSError):
                if os.listdir(folder) == [".gitignore"]:
                    shutil.rmtree(folder)


def _put(draft: Path | None, path: Path) -> None:
    if draft is None:
        path.unlink(missing_ok=True)
    else:
        os.replace(draft, path)


def _draft(path: Path, content: bytes, drafts: list[Path]) -> Path:
    make_folder(path.parent)
    drafts.append(draft := path.with_name(f".ranktrace-{secrets.token_hex(6)}.tmp"))
    with open(draft, "xb", opener=private) as file:
        if path.exists():
            status = path.stat()
            if sys.platform != "win32":
                with contextlib.suppress(PermissionError):
                    os.chown(draft, status.st_uid, status.st_gid)
            draft.chmod(stat.S_IMODE(status.st_mode))
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    return draft
