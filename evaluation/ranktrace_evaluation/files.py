"""The files that ranktrace writes for users: reports, and caches named by their contents."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import json
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

from ranktrace.internal import DRAFT, FOLDER_MODE, InputError, atomic, make_folder, private

_DESCRIPTORS = ("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/")


@contextlib.contextmanager
def writing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` when the block completes. Raises OSError.

    An existing file keeps its permissions, its owner and its links. A stream is added to.
    """
    if _is_stream(path):
        with open(path, "ab", opener=private) as stream:
            yield stream
        return
    path = Path(os.path.realpath(path))
    if not path.exists():
        with atomic(path) as draft, open(draft, "xb", opener=private) as new:
            yield new
        return
    if not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    # Only trying tells whether it can be replaced, so the content is kept until then.
    folder = path.parent if os.access(path.parent, os.W_OK) else None
    with tempfile.NamedTemporaryFile(prefix=".ranktrace-", suffix=DRAFT, dir=folder) as content:
        yield content.file
        if not (folder and path.stat().st_nlink == 1 and _replaced(path, content)):
            _copy(content, path)


def _copy(content: IO[bytes], path: Path) -> None:
    content.seek(0)
    with open(path, "wb", opener=private) as file:
        shutil.copyfileobj(content, file)


def _is_stream(path: Path) -> bool:
    """Others write to it too, or it is no file that could be replaced."""
    name = os.path.abspath(path)
    shared = name.startswith(_DESCRIPTORS) or name == os.environ.get("GITHUB_STEP_SUMMARY")
    return shared or (path.exists() and not path.is_file())


def _replaced(path: Path, content: IO[bytes]) -> bool:
    """False for a file that is another user's, or is mounted by itself."""
    old = path.stat()
    try:
        with atomic(path, durable=True) as draft:
            _copy(content, draft)
            if sys.platform != "win32":
                os.chown(draft, old.st_uid, old.st_gid)
            draft.chmod(stat.S_IMODE(old.st_mode))
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.EACCES, errno.EBUSY, errno.EXDEV, errno.EINVAL, errno.ENOTSUP):
            raise
        return False
    return True


def save_bytes(path: Path, content: bytes) -> None:
    """For ranktrace's own state and caches. Raises OSError."""
    make_folder(path.parent)
    with writing(path) as file:
        file.write(content)


@contextlib.contextmanager
def exporting(path: str | os.PathLike[str], *, parents: bool = False) -> Iterator[IO[bytes]]:
    """For a file that the user named."""
    target = Path(path).expanduser()
    try:
        if parents:
            make_folder(target.parent)
        with writing(target) as file:
            yield file
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror or error}. Name another file.") from None
    note_output(target)


def save(path: str | os.PathLike[str], pieces: Iterable[str], *, parents: bool = False) -> None:
    with exporting(path, parents=parents) as file:
        file.writelines(piece.encode(errors="backslashreplace") for piece in pieces)


def note_output(path: Path) -> None:
    """A report that ranktrace writes into the project is no change to it, and does not stop a run from resuming."""
    with contextlib.suppress(OSError):
        if any(unfinished_folder().glob("*.files")):
            output_mark(path).touch()


def output_mark(path: str | Path) -> Path:
    return unfinished_folder() / f"{digest(os.path.realpath(path))[:32]}.output"


def digest(value: object) -> str:
    """Of any JSON value, whatever the order of its keys. Anything else counts as its text."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def state_folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state").expanduser() / "ranktrace"


def unfinished_folder() -> Path:
    """Of checkpoints, and the fingerprints that they were made under."""
    return state_folder() / "unfinished"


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


def folder_hash(folder: Path) -> str:
    hashes = {}
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            hashes[path.relative_to(folder).as_posix()] = hashlib.file_digest(file, "sha256").hexdigest()
    return digest(hashes)


def hub_commit(name: str, revision: str | None = None) -> str | None:
    """As the Hugging Face hub has it, or offline its local cache. None if neither does."""
    with contextlib.suppress(ImportError):
        from huggingface_hub import hf_hub_download

        for file in ("config.json", "modules.json", "adapter_config.json"):
            with contextlib.suppress(Exception):  # Its errors have no common class. Loading reports them.
                return Path(hf_hub_download(name, file, revision=revision)).parent.name
    return None
