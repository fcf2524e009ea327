"""Who may open the files that are made for a store."""

from __future__ import annotations

import contextlib
import os
import stat
from pathlib import Path
from typing import NamedTuple


class Permissions(NamedTuple):
    mode: int
    """Of a file."""
    user: int
    group: int

    @classmethod
    def of_file(cls, path: Path) -> Permissions:
        status = path.stat()
        return cls(status.st_mode & 0o666, status.st_uid, status.st_gid)

    @classmethod
    def inside(cls, folder: Path) -> Permissions:
        """Private, unless the folder is shared on purpose. The 755 of a plain `mkdir` shows no purpose."""
        status = folder.stat()
        given, mode = status.st_mode, 0o600
        if given & (stat.S_IWGRP | stat.S_ISGID) or not given & stat.S_IROTH:
            mode |= given & 0o060
        if given & stat.S_IWOTH:
            mode |= given & 0o006
        return cls(mode, status.st_uid, status.st_gid)

    def apply(self, path: Path) -> None:
        """To a file or folder that was made private. What root writes must stay open to the store's owner."""
        mode = self.mode
        if path.is_dir():
            mode |= (mode & 0o444) >> 2
        if os.name == "posix":
            # Only root may give a file away, and some file systems have no owners or modes.
            with contextlib.suppress(OSError):
                os.chown(path, self.user if os.geteuid() == 0 else -1, self.group)
            if path.stat().st_gid != self.group and not mode & stat.S_IROTH:
                mode &= ~stat.S_IRWXG
            with contextlib.suppress(OSError):
                path.chmod(mode)
