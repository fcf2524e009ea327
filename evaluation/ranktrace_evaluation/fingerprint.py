"""The state of the files that a pipeline may depend on, so that saved answers are resumed only with the same ones.

It covers the whole project, since native code and child processes read files unseen, and whatever Python imports or
opens elsewhere. Each process that runs the pipeline appends to one file of JSON lines as it goes, so a kill loses none.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.util
import json
import os
import re
import secrets
import stat
import sys
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

from ranktrace.internal import PROJECT_FOLDER, make_folder, private
from ranktrace_evaluation.files import cache_folder, digest, output_mark, state_folder, unfinished_folder

_KEPT_SECONDS = 7 * 86_400
_MAX_LISTED = 10_000
"""Files that are noted when a run starts. The rest of a larger project go by whether they were touched since."""
_MAX_HASHED_FILE, _MAX_HASHED = 1 << 20, 64 << 20
_TOOL_FILES = re.compile(
    rf"\.(git|hg|svn|idea|vscode|tox|nox|ipynb_checkpoints|DS_Store|coverage)|{re.escape(PROJECT_FOLDER)}(-.*)?"
    r"|__pycache__|node_modules|nohup\.out|logs?|.*(\.log(\.[\d_-]+)?|\.sw[op]|-shm|~)"
)
_TOOL_FOLDER_MARKS = frozenset({"pyvenv.cfg", "conda-meta", "CACHEDIR.TAG"})
_TRANSIENT = re.compile(r"^/(proc|sys|dev(?!/shm/))(/|$)|[/\\](ray[/\\]session_|\.ranktrace[/\\-])")
_INSTALLED = re.compile(r"[/\\](site-packages|dist-packages|lib[/\\]python3[^/\\]*)[/\\]")
_EVENTS = frozenset({"open", "os.rename", "os.remove", "os.listdir", "os.scandir", "sqlite3.connect"})

_State = list[Any] | None
"""A hash of the content if it is small, and then its size and times. None if there is no such file."""


class Watch(NamedTuple):
    """What a process needs in order to add to a fingerprint."""

    file: str
    root: str
    own: tuple[str, ...]
    """Ranktrace's store, state and caches."""

    def skips(self, path: str) -> bool:
        return bool(_TRANSIENT.search(path)) or any(
            path == own or path.startswith((own + os.sep, own + ".")) for own in self.own
        )


_current: ContextVar[Fingerprint | None] = ContextVar("fingerprint", default=None)
_recorders: list[_FileRecorder] = []


class Fingerprint:
    def __init__(self, folder: Path, store: str | None) -> None:
        """Of the git repository that `folder` is in, or else of that folder. Take it before the pipeline is loaded."""
        self.id = secrets.token_hex(16)
        self._cited = False
        self._made = [each for each in _path(self.id).parents if not each.exists()]
        roots = (each for each in (folder, *folder.parents) if os.path.exists(each / ".git"))
        root = next((str(each) for each in roots if str(each) != os.path.expanduser("~")), str(folder))
        own = [str(place) for place in (state_folder(), cache_folder(""), store) if place]
        self._watch = Watch(str(_path(self.id)), root, tuple(map(os.path.abspath, own)))
        files: dict[str, _State] = {}
        # Where the home folder is read-only a run still works, and cannot be resumed.
        with contextlib.suppress(OSError):
            make_folder(unfinished_folder())
            _remove_expired()
            began, states, paths = time.time_ns(), _States(), _project(root, self._watch)
            files = {path: states.of(path) for _, path in zip(range(_MAX_LISTED), paths, strict=False)}
            with open(self._watch.file, "x", encoding="utf-8", opener=private) as file:
                print(json.dumps([root, began, len(files) < _MAX_LISTED, files]), file=file)
        self._recorder = _FileRecorder(self._watch)
        held = _held_for_writing()
        for path in files:
            if held.get(_inode(path)):
                self._recorder.writes(path, appends=True)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Add the files that this process and its workers use meanwhile."""
        self._recorder.start()
        try:
            yield
        finally:
            self._recorder.sync()
            _recorders.remove(self._recorder)

    def cite(self) -> str:
        """Its id, for a checkpoint to keep."""
        self._cited = True
        return self.id

    def abandon(self) -> None:
        """After an error, leave nothing behind unless a checkpoint needs it."""
        if not self._cited:
            with contextlib.suppress(OSError):
                _path(self.id).unlink()
                for folder in self._made:
                    folder.rmdir()

    def changes_since(self, earlier: Iterable[str]) -> str:
        """What differs from a run's fingerprints, given by id and oldest first, in words. Empty if nothing does."""
        if not (ids := [id for id in dict.fromkeys(earlier) if id != self.id]):
            return ""
        if (before := _load(ids)) is None:
            return "the record of its files is gone"
        now = _load([self.id])
        changed = before.changed(self._watch, now.written if now else set())
        here = os.path.join(os.getcwd(), "")
        names = sorted((path.removeprefix(here) for path in changed), key=lambda name: (os.path.isabs(name), name))
        more = f" and {len(names) - 5:,} more files" if len(names) > 5 else ""
        return f"{', '.join(names[:5])}{more} changed since" if names else ""

    def remove(self, earlier: Iterable[str] = ()) -> None:
        """Once there is nothing to resume."""
        for id in {self.id, *earlier}:
            if (enclosing := _current.get()) is None or id != enclosing.id:
                with contextlib.suppress(OSError):
                    _path(id).unlink()


@contextlib.contextmanager
def fingerprinted(folder: Path, store: str | None) -> Iterator[Fingerprint]:
    """Watch a block, and remove the fingerprint if it completes. The runs of a sweep share the sweep's."""
    if (enclosing := _current.get()) is not None:
        yield enclosing
        return
    fingerprint = Fingerprint(folder, store)
    token = _current.set(fingerprint)
    try:
        with fingerprint.watching():
            yield fingerprint
    except BaseException:
        fingerprint.abandon()
        raise
    finally:
        _current.reset(token)
    fingerprint.remove()


def is_on_record(id: str) -> bool:
    return _path(id).is_file()


def watches() -> list[Watch]:
    return [recorder.watch for recorder in _recorders]


def join(others: Sequence[Watch]) -> None:
    """Add to another process's fingerprints, for the rest of this one's life."""
    for watch in others:
        if watch not in watches() and os.path.exists(watch.file):
            _FileRecorder(watch).start()


def sync() -> None:
    """Note what a search has imported and written, now that it is over."""
    for recorder in _recorders[:]:
        recorder.sync()


def _path(id: str) -> Path:
    # An id may come from a store, so it must not be able to name a path.
    return unfinished_folder() / f"{digest(id)[:32]}.files"


def _remove_expired() -> None:
    for path in unfinished_folder().iterdir():
        with contextlib.suppress(OSError):
            if path.stat().st_mtime < time.time() - _KEPT_SECONDS:
                path.unlink()


def _project(root: str, watch: Watch) -> Iterator[str]:
    """Its files, ignored by git or not, nearest first. A folder ends in a separator."""
    waiting, seen = deque([root]), set()
    while waiting:
        folder = waiting.popleft()
        with contextlib.suppress(OSError):
            if (real := os.path.realpath(folder)) in seen:
                continue
            seen.add(real)
            if folder != root and any(os.path.exists(os.path.join(folder, mark)) for mark in _TOOL_FOLDER_MARKS):
                continue
            with os.scandir(folder) as entries:
                for entry in entries:
                    if _TOOL_FILES.fullmatch(entry.name) or watch.skips(entry.path):
                        continue
                    if os.path.isdir(entry):
                        waiting.append(entry.path)
                    else:
                        yield entry.path
            yield os.path.join(folder, "")


class _States:
    """Hashing stops at a budget, past which a file goes by its size and times."""

    def __init__(self, budget: float = _MAX_HASHED) -> None:
        self._budget = budget

    def of(self, path: str) -> _State:
        try:
            status = os.stat(path)
            if path.endswith(os.sep):
                return []
            if stat.S_ISDIR(status.st_mode):
                return [digest(sorted(name for name in os.listdir(path) if not _TOOL_FILES.fullmatch(name)))]
            # SQLite makes an empty write-ahead log merely to read.
            if not stat.S_ISREG(status.st_mode) or (path.endswith("-wal") and not status.st_size):
                return None
            content = None
            if status.st_size <= min(_MAX_HASHED_FILE, self._budget) and not _INSTALLED.search(path):
                self._budget -= status.st_size
                with contextlib.suppress(PermissionError):
                    content = hashlib.sha256(Path(path).read_bytes()).hexdigest()[:32]
            return [content, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
        except (OSError, ValueError):
            return None


def _same(before: _State, now: _State) -> bool:
    if before and now:
        return bool(before[0] == now[0] if before[0] and now[0] else before[1:] == now[1:])
    return not before and not now


class _FileUse(NamedTuple):
    root: str
    began: int
    complete: bool
    files: dict[str, _State]
    read: set[str]
    written: set[str]
    unsettled: set[str]
    """Written with no final state: logs, and what was being written when the run was killed."""

    def changed(self, watch: Watch, rewritten: set[str]) -> Iterator[str]:
        states, held = _States(float("inf")), _held_for_writing()
        for path in {*self.files, *_project(self.root, watch)}:
            now = states.of(path)
            if path in self.files or self.complete:
                same = _same(self.files.get(path), now)
            else:
                same = _touched(path) < self.began
            if same:
                continue
            is_output = path in self.unsettled or path in rewritten or (now is None and path in self.written)
            if path in self.read or not (is_output or held.get(_inode(path)) or output_mark(path).exists()):
                yield path


def _load(ids: Sequence[str]) -> _FileUse | None:
    """A file has the state in which it was first seen, or else in which the pipeline last left it."""
    record = None
    try:
        for id in ids:
            header, *events = map(json.loads, _path(id).read_bytes().splitlines())
            root, began, complete, files = header
            record = record or _FileUse(root, began, complete, files, set(), set(), set())
            for event, path, state in events:
                if event == "read":
                    record.read.add(path)
                    record.files.setdefault(path, state)
                elif event == "writing":
                    record.written.add(path)
                    record.unsettled.add(path)
                else:
                    record.unsettled.discard(path)
                    record.files[path] = state
    except (OSError, ValueError):
        return None
    return record


def _touched(path: str) -> int:
    try:
        status = os.stat(path)
    except OSError:
        return 0
    return max(status.st_mtime_ns, status.st_ctime_ns)


def _inode(file: str | int) -> tuple[int, int] | None:
    try:
        status = os.stat(file)
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


def _held_for_writing() -> dict[tuple[int, int] | None, bool]:
    """The files that this process has open to write, such as a redirected stdout, and whether only to write."""
    held: dict[tuple[int, int] | None, bool] = {}
    if sys.platform != "win32":
        import fcntl

        for descriptor in map(int, os.listdir("/dev/fd") if os.path.isdir("/dev/fd") else ()):
            with contextlib.suppress(OSError):
                if (mode := fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE) and (inode := _inode(descriptor)):
                    held[inode] = mode == os.O_WRONLY
    return held


class _FileRecorder:
    """One process's part. Any thread may call it, and its own reading calls it again, so it takes no lock."""

    def __init__(self, watch: Watch) -> None:
        self.watch = watch
        self._states = _States()
        self._read: set[str] = set()
        self._writing: dict[str, bool] = {}
        """Whether each was opened to append."""
        self._logs: set[str] = set()
        self._modules: set[str] = set()
        self._hashing: ContextVar[bool] = ContextVar("hashing", default=False)

    def start(self) -> None:
        _install_hook()
        _recorders.append(self)
        self.sync()

    def reads(self, path: str) -> None:
        if path not in self._read and not self._hashing.get() and not self.watch.skips(path):
            self._read.add(path)
            self._add("read", path)
            if path in self._logs:
                self._writing[path] = True

    def writes(self, path: str, *, appends: bool = False) -> None:
        known = path in self._writing or (appends and path in self._logs and path not in self._read)
        if not known and not self.watch.skips(path):
            self._writing[path] = appends
            self._add("writing", path)

    def sync(self) -> None:
        if len(self._modules) != len(sys.modules):
            modules = sys.modules.copy()
            self._imported(module for name, module in modules.items() if name not in self._modules)
            self._modules = set(modules)
        held = _held_for_writing() if self._writing else {}
        for path, appends in self._writing.copy().items():
            only_written = held.get(_inode(path))
            is_log = path not in self._read and (appends or only_written)
            if is_log or only_written is None:
                self._writing.pop(path, None)
            if is_log:
                self._logs.add(path)
            else:
                self._add("wrote", path)

    def _imported(self, modules: Iterable[object]) -> None:
        known = _installed_lines(tuple(_touched(each) for each in sys.path if _INSTALLED.search(f"{each}{os.sep}")))
        lines = {}
        for module in modules:
            try:
                # Asking a lazy module for an attribute would load it.
                path = object.__getattribute__(module, "__dict__")["__file__"]
                if path not in known and self.watch.skips(path := os.path.abspath(path)):
                    continue
            except (AttributeError, KeyError, TypeError):
                continue
            if path in known:
                lines[path] = known[path]
            elif _INSTALLED.search(path):
                lines[path] = known[path] = self._line("read", path)
            elif path not in self._read:
                lines[path] = self._line("read", path)
        if new := lines.keys() - self._read:
            self._read |= new
            self._writing |= dict.fromkeys(self._logs & new, True)
            self._append(b"".join(map(lines.__getitem__, new)))

    def _add(self, event: str, path: str) -> None:
        self._append(self._line(event, path))

    def _line(self, event: str, path: str) -> bytes:
        token = self._hashing.set(True)
        try:
            return f"{json.dumps([event, path, None if event == 'writing' else self._states.of(path)])}\n".encode()
        finally:
            self._hashing.reset(token)

    def _append(self, lines: bytes) -> None:
        token = self._hashing.set(True)
        try:
            with open(os.open(self.watch.file, os.O_WRONLY | os.O_APPEND), "wb") as file:
                file.write(lines)
        except OSError:
            # A record with a gap must not vouch for a resume.
            with contextlib.suppress(OSError):
                os.unlink(self.watch.file)
        finally:
            self._hashing.reset(token)


@functools.lru_cache(1)
def _installed_lines(folder_times: tuple[int, ...]) -> dict[str, bytes]:
    """By module file. A framework has thousands, so they are looked at again only once something has been installed."""
    return {}


@functools.cache
def _install_hook() -> None:
    """An audit hook cannot be removed, so there is one, which is idle while nothing watches."""

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _EVENTS and _recorders:
            # What a hook raises fails the application's own call.
            with contextlib.suppress(Exception):
                for recorder in _recorders[:]:
                    _observe(recorder, event, arguments)

    sys.addaudithook(hook)


def _observe(recorder: _FileRecorder, event: str, arguments: tuple[Any, ...]) -> None:
    if isinstance(arguments[0], int):
        return
    name = os.fsdecode(arguments[0] or ".")
    path = os.path.abspath(name.removeprefix("file:").partition("?")[0] if event == "sqlite3.connect" else name)
    if "__pycache__" in path:
        if event == "open" and path.endswith(".pyc"):
            recorder.reads(importlib.util.source_from_cache(path))
    elif event == "open":
        flags = arguments[2]
        if os.path.isdir(path):
            return
        if not flags & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL):
            recorder.reads(path)
        if flags & (os.O_WRONLY | os.O_RDWR):
            recorder.writes(path, appends=bool(flags & os.O_APPEND))
    elif event == "sqlite3.connect":
        for each in (path, f"{path}-wal"):
            recorder.reads(each)
            recorder.writes(each)
    elif event in ("os.rename", "os.remove"):
        for each in arguments[: 2 if event == "os.rename" else 1]:
            recorder.writes(os.path.abspath(os.fsdecode(each)))
    # The project's folders are compared file by file, and those that imports search by what was imported.
    elif not (path in sys.path or Path(path).is_relative_to(recorder.watch.root)):
        recorder.reads(path)
