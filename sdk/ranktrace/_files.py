"""Files and folders that hold what was recorded, and so are for their owner alone."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

PROJECT_FOLDER = ".ranktrace"
FILE_MODE, FOLDER_MODE = 0o600, 0o700


def make_folder(folder: Path) -> None:
    """Make a folder and its missing parents, each private. One that the user made keeps its permissions."""
    for each in (*reversed(folder.parents), folder):
        if not each.is_dir():
            each.mkdir(FOLDER_MODE, exist_ok=True)
        if each.name == PROJECT_FOLDER and not (ignore := each / ".gitignore").exists():
            # It may be read-only, or another user's.
            with contextlib.suppress(OSError):
                each.chmod(FOLDER_MODE)
                ignore.write_text("*\n", encoding="utf-8")


def private(path: str | os.PathLike[str], flags: int) -> int:
    """An `opener=` for `open`: a file that it creates is private from its first byte."""
    return os.open(path, flags, FILE_MODE)
