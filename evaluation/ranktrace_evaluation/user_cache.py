"""The user's own folders: state, and things that can be fetched or made again."""

import os
from pathlib import Path

from ranktrace._files import FOLDER_MODE, make_folder
from ranktrace_evaluation.digests import digest
from ranktrace_evaluation.saving import save_bytes


def state_folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state").expanduser() / "ranktrace"


def cache_folder(name: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ranktrace" / name


def private_folder(path: Path) -> Path:
    """Make it, and close it to other users even if it was there: what is kept in it has not been redacted."""
    make_folder(path)
    path.chmod(FOLDER_MODE)
    return path


class Entries:
    """One file a key, named by its digest. Each appears whole, and only its owner can read it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()

    def _path(self, key: object) -> Path:
        name = digest(key)
        return self.folder / name[:2] / f"{name}.json"

    def get(self, key: object) -> bytes | None:
        try:
            return self._path(key).read_bytes()
        except OSError:
            return None

    def put(self, key: object, content: bytes) -> None:
        """Raises OSError."""
        private_folder(self.folder)
        save_bytes(self._path(key), content)
