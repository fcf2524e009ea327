"""Finding the way to a store: open its segments, own its file, or go through the collector that does."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ranktrace.internal import (
    DEFAULT_DB,
    FILE_MODE,
    SUFFIX,
    InputError,
    lifecycle,
    make_folder,
    require_extra,
    spool_folder,
)
from ranktrace_collector.store.interface import S3, Store, Unavailable

if TYPE_CHECKING:
    from ranktrace_collector.store.file import FileStore
    from ranktrace_collector.store.local import LocalStore
    from ranktrace_collector.store.remote import RemoteStore

WAIT_SECONDS = 30.0

Location = str | os.PathLike[str] | None

log = logging.getLogger("ranktrace.collector")


@contextlib.contextmanager
def open_store(db: Location, *, create: bool = False, wait: float | None = None) -> Iterator[Store]:
    """The store at a path or URL, with its spool taken in, and the searches that this process has yet to put there.

    Other commands wait while a file is held this way. `wait` is the seconds to wait for a file that another holds, or
    for a collector's first answer.
    """
    if is_collector(db):
        from ranktrace_collector.store.remote import connect

        with contextlib.closing(connect(str(db), wait=wait)) as remote:
            yield remote
            # The collector warns only in its own log.
            with contextlib.suppress(InputError):
                for each in remote.damage():
                    log.warning("%s", each.description)
        return
    from ranktrace_collector.store.local import LocalStore

    if not shared(db):
        lifecycle.catch_up(spool_folder(store_path(db)))
    with reach(db, create=create, wait=wait) as store:
        if isinstance(store, LocalStore):
            try:
                store.take_spool()
            except Unavailable as error:
                # With a full disk, `prune` and `delete` must still open the store.
                log.warning("some spooled traces are not in the store yet: %s", error)
        yield store


def is_collector(db: Location) -> bool:
    return isinstance(db, str) and "://" in db and not db.startswith(S3)


def is_segments(db: Location) -> bool:
    return shared(db) and not is_collector(db)


def need_segments() -> None:
    require_extra("segments", "fsspec", "cachetools")


def store_path(db: Location) -> Path:
    return Path(DEFAULT_DB if db is None else db).expanduser().resolve()


def shared(db: Location) -> bool:
    """Whether any number of processes can open it at once, as they can all but a DuckDB file."""
    place = located(db)
    return "://" in place or place.endswith(os.sep)


def located(db: Location) -> str:
    """A name for the store that holds in any working folder. A folder's ends in a separator."""
    if isinstance(db, str) and "://" in db:
        return db
    path = store_path(db)
    folder = os.path.isdir(path) or (isinstance(db, str) and db.endswith(("/", os.sep)))
    return os.path.join(path, "") if folder else str(path)


def writable(path: Path) -> bool:
    """Nobody locks a store that cannot be written, so every command reads it directly."""
    return os.access(path, os.W_OK) and os.access(path.parent, os.W_OK)


def owner_file(path: Path) -> Path:
    """Where a running collector leaves its address and key."""
    return path.with_name(f"{path.name}.owner")


@contextlib.contextmanager
def reach(
    db: Location, *, create: bool, read_only: bool = False, wait: float | None = None, **settings: Any
) -> Iterator[LocalStore | RemoteStore]:
    """Open the segments, own the file, or connect to the collector that does; wait for any other holder."""
    if is_segments(db):
        if (file := Path(located(db), DEFAULT_DB.name)).is_file():
            raise InputError(f"{file.parent} is a folder; give --db the file in it, {file}")
        need_segments()
        from ranktrace_collector.segments.store import open_segments

        with open_segments(located(db), create=create, read_only=read_only, **settings) as segments:
            yield segments
        return
    path = store_path(db)
    if os.path.isdir(path.parent) and not os.access(path.parent, os.X_OK):
        raise InputError(f"{path.parent} is private to its owner; give --db the URL of a collector")
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is a pipe or a device, and cannot hold a store; name a file with --db")
    if not path.exists() and (read_only or not (create or any(spool_folder(path).glob(f"*{SUFFIX}")))):
        raise InputError(
            f"there is no store at {path}; record a search or run `ranktrace demo` first, or name another with --db"
        )
    deadline = time.monotonic() + (wait or WAIT_SECONDS)
    with contextlib.ExitStack() as stack:
        while True:
            try:
                store = stack.enter_context(_reach_now(path, read_only, wait, settings))
                break
            except Unavailable:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.02)
        yield store


@contextlib.contextmanager
def _reach_now(
    path: Path, read_only: bool, wait: float | None, settings: dict[str, Any]
) -> Iterator[FileStore | RemoteStore]:
    from filelock import FileLock, Timeout

    from ranktrace_collector.store import database
    from ranktrace_collector.store.file import FileStore

    with contextlib.ExitStack() as stack:
        store: FileStore | RemoteStore
        frozen = path.exists() and not writable(path)
        try:
            if not frozen:
                make_folder(path.parent)
                mode = path.stat().st_mode & 0o666 if path.exists() else FILE_MODE
                # DuckDB's own lock does not keep out this process's other threads, nor cover creating the file.
                stack.enter_context(FileLock(f"{path}.lock", timeout=0, mode=mode, thread_local=False))
                owner_file(path).unlink(missing_ok=True)
                if not path.exists():
                    database.create(path, database.Permissions.inside(path.parent)._replace(mode=FILE_MODE))
            opened = database.Database(path, read_only=read_only or frozen, **settings)
            stack.callback(opened.close)
            store = stack.enter_context(contextlib.closing(FileStore(opened)))
        except Timeout:
            store = stack.enter_context(contextlib.closing(_owner(path, wait)))
        except OSError as error:
            raise InputError(f"cannot open a store at {path}: {error.strerror}; give --db another path") from None
        yield store


def _owner(path: Path, wait: float | None) -> RemoteStore:
    try:
        owner = json.loads(owner_file(path).read_text())
    except PermissionError:
        raise InputError(f"another user's collector holds {path}; give its URL as --db") from None
    except (FileNotFoundError, ValueError):
        raise Unavailable(
            f"another ranktrace command has held {path} for {wait or WAIT_SECONDS:g} s; wait for it to end, "
            "or run `ranktrace serve`, through which commands share a store"
        ) from None
    from ranktrace_collector.store.remote import connect

    return connect(owner["url"], key=owner["key"], wait=wait)
