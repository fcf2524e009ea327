"""Where things that can be fetched or made again are kept."""

import os
import tempfile
from pathlib import Path

from ranktrace_evaluation.digests import digest


def cache_folder(name: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ranktrace" / name


def private_folder(path: Path) -> Path:
    """Make it, and close it to other users even if it was there: what is kept in it has not been redacted."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.chmod(0o700)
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
        path = self._path(key)
        descriptor, draft = tempfile.mkstemp(suffix=".partial", dir=private_folder(self.folder))
        try:
            with open(descriptor, "wb") as file:
                file.write(content)
            path.parent.mkdir(exist_ok=True)
            os.replace(draft, path)
        except BaseException:
            Path(draft).unlink(missing_ok=True)
            raise
