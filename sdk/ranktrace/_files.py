"""Files and folders that hold what was recorded, and so are for their owner alone."""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

PROJECT_FOLDER = ".ranktrace"
DRAFT = ".part"
"""Ends the name of what is not yet whole. A process that is killed leaves one behind."""
FILE_MODE, FOLDER_MODE = 0o600, 0o700


def make_folder(folder: Path) -> None:
    """Make a folder and its missing parents, each private. One that the user made keeps its permissions."""
    for each in (*reversed(folder.parents), folder):
        if not each.is_dir():
            each.mkdir(FOLDER_MODE, exist_ok=True)
        if each.name == PROJECT_FOLDER and not (ignore := each / ".gitignore").exists():
            # It may be read-only, or another user's.
            with contextlib.suppress(OSError):
                if not _shared_with(each.stat()):
                    each.chmod(FOLDER_MODE)
                ignore.write_text("*\n", encoding="utf-8")


def private(path: str | os.PathLike[str], flags: int) -> int:
    """An `opener=` for `open`: a file that it creates is private from its first byte."""
    return os.open(path, flags, FILE_MODE)


@contextlib.contextmanager
def atomic(path: Path, *, durable: bool = False, within: Path | None = None) -> Iterator[Path]:
    """Where to make a file or a folder that then takes the name `path` whole. After an error nothing is left.

    A `durable` file is on the disk, under its name, when the block ends. The draft lies `within` a folder on the same
    file system, or else beside `path`.
    """
    draft = (within or path.parent) / f".ranktrace-{os.urandom(8).hex()}{DRAFT}"
    try:
        yield draft
        if durable:
            sync(draft)
        draft.replace(path)
    finally:
        shutil.rmtree(draft, ignore_errors=True) if draft.is_dir() else draft.unlink(missing_ok=True)
    if durable:
        sync(path.parent)


def sync(path: Path) -> None:
    """Write a file, or a folder's names, to the disk. Windows cannot open a folder, and has no need to."""
    if os.name == "posix" or not path.is_dir():
        descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def share(descriptor: int, folder: Path) -> None:
    """Open a new file or folder to those with whom the user shares the folder that it is in, if any."""
    if os.name != "posix":
        return
    # Some file systems have no owners or modes.
    with contextlib.suppress(OSError):
        status = folder.stat()
        if others := _shared_with(status):
            is_folder = stat.S_ISDIR(os.fstat(descriptor).st_mode)
            os.fchmod(descriptor, FOLDER_MODE | stat.S_ISGID | others if is_folder else FILE_MODE | others & 0o044)
            os.fchown(descriptor, -1, status.st_gid)
        if os.geteuid() == 0:
            os.fchown(descriptor, status.st_uid, -1)


def _shared_with(folder: os.stat_result) -> int:
    """The permission bits of the group and of others, if they were given the right to write to a folder."""
    mode = stat.S_IMODE(folder.st_mode)
    # Neither /tmp nor what a umask of 002 makes is shared on purpose.
    if os.name != "posix" or mode & stat.S_ISVTX:
        return 0
    if mode == 0o775 and (folder.st_uid, folder.st_gid) == (os.geteuid(), os.getegid()):
        return 0
    return (stat.S_IRWXG if mode & stat.S_IWGRP else 0) | (stat.S_IRWXO if mode & stat.S_IWOTH else 0)
