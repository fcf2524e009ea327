"""Named, immutable objects in a bucket or a folder. Each appears whole or not at all."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import pyarrow as pa
from pyarrow import fs

from ranktrace.internal import DRAFT, FOLDER_MODE, InputError, atomic, make_folder, private, sync
from ranktrace_collector.store.arrow import storable
from ranktrace_collector.store.database import Permissions
from ranktrace_collector.store.interface import S3, Outdated, Unavailable

AT_ONCE = 16
_LISTINGS = _WRITES = 3

Item = TypeVar("Item")
Answer = TypeVar("Answer")


class Missing(Outdated):
    """There is no such object, or no longer."""


def together(work: Callable[[Item], Answer], items: Iterable[Item]) -> list[Answer]:
    """Requests to a bucket mostly wait."""
    if len(items := list(items)) < 2:
        return list(map(work, items))
    with ThreadPoolExecutor(AT_ONCE, "ranktrace-objects") as pool:
        try:
            return list(pool.map(work, items))
        finally:
            pool.shutdown(cancel_futures=True)


def objects_at(place: str) -> Objects:
    if not place.startswith(S3):
        storable(place)
        if Path(place).is_file():
            raise InputError(f"{Path(place)} is a file, not a folder; leave the / off its end")
        return _Folder(place, fs.LocalFileSystem(), Path(place).as_posix())
    if not re.fullmatch(r"[\w.-]+(/(?!\.\.?(/|$))[^/?#\x00-\x1f\ud800-\udfff]+)*/?", root := place.removeprefix(S3)):
        # The text is not repeated, since it may hold a key.
        raise InputError("--db takes s3://bucket/prefix and no more; keys and the endpoint come from AWS_* variables")
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL") or None
    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or None
    # With a delayed open, a small object takes one request where it would take three.
    delayed = {"allow_delayed_open": True} if int(pa.__version__.partition(".")[0]) >= 21 else {}
    bucket = fs.S3FileSystem(
        endpoint_override=endpoint, region=region, connect_timeout=3, request_timeout=10, **delayed
    )
    return Objects(place, bucket, root.rstrip("/"))


class Objects:
    remote = True

    def __init__(self, place: str, system: fs.FileSystem, root: str) -> None:
        self.place, self._system, self._root = place, system, root

    @contextlib.contextmanager
    def failing(self, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if isinstance(error, FileNotFoundError) or "NO_SUCH_KEY" in str(error):
                raise Missing(
                    f"{name} has gone from {self.place}; try again. `delete` may have taken it, or `compact` "
                    "during a long read; give that a longer --grace"
                ) from None
            raise Unavailable(f"the store {self.place} failed: {str(error).splitlines()[0]}") from None

    def _entries(self, folder: str, *, deep: bool) -> dict[str, fs.FileInfo]:
        selector = fs.FileSelector(f"{self._root}/{folder}".rstrip("/"), allow_not_found=True, recursive=deep)
        for _ in range(_LISTINGS):
            # pyarrow fails on a folder that is made just after it was found missing.
            with contextlib.suppress(Missing), self.failing(folder):
                return {each.path[len(self._root) + 1 :]: each for each in self._system.get_file_info(selector)}
        raise Unavailable(f"cannot list {folder or 'the top'} of {self.place}; try again")

    def under(self, folder: str) -> dict[str, int]:
        """The size of each object, at any depth, by name."""
        return {name: each.size for name, each in self._entries(folder, deep=True).items() if each.is_file}

    def children(self, folder: str) -> list[str]:
        return list(self._entries(folder, deep=False))

    def make(self) -> None:
        """A prefix needs no making, and a bucket is its owner's to make."""

    def tidy(self, seconds: float) -> None:
        """Delete what killed writers left that long ago. In a bucket that is for a lifecycle rule."""

    def open(self, name: str) -> pa.NativeFile:
        with self.failing(name):
            return self._system.open_input_file(f"{self._root}/{name}")

    def get(self, name: str) -> pa.Buffer:
        with self.failing(name), self.open(name) as file:
            return file.read_buffer()

    def put(self, name: str, content: bytes | pa.Buffer) -> None:
        """Durable on return."""
        with self.failing(name), self._system.open_output_stream(f"{self._root}/{name}", compression=None) as file:
            file.write(content)

    def rename(self, name: str, to: str) -> None:
        with self.failing(name):
            self._system.move(f"{self._root}/{name}", f"{self._root}/{to}")

    def delete(self, name: str) -> None:
        with contextlib.suppress(Missing), self.failing(name):
            self._system.delete_file(f"{self._root}/{name}")


class _Folder(Objects):
    """pyarrow's local files are neither synced nor renamed into place."""

    remote = False

    def make(self) -> None:
        try:
            make_folder(Path(self._root))
            sync(Path(self._root).parent)
        except OSError as error:
            raise InputError(f"cannot make a store at {self.place}: {error.strerror}; choose another place") from None

    def tidy(self, seconds: float) -> None:
        for draft in Path(self._root).glob(f".*{DRAFT}"):
            with contextlib.suppress(OSError):
                if draft.stat().st_mtime <= time.time() - seconds:
                    (draft.rmdir if draft.is_dir() else draft.unlink)()

    def delete(self, name: str) -> None:
        super().delete(name)
        with contextlib.suppress(OSError):
            for folder in Path(name).parents[:-2]:
                Path(self._root, folder).rmdir()

    def put(self, name: str, content: bytes | pa.Buffer) -> None:
        try:
            for _ in range(_WRITES - 1):
                # A deletion takes all drafts, and the folders that it empties.
                with contextlib.suppress(FileNotFoundError):
                    return self._put(name, content)
            self._put(name, content)
        except OSError as error:
            raise Unavailable(f"cannot write to {self.place}: {error.strerror}") from None

    def _put(self, name: str, content: bytes | pa.Buffer) -> None:
        """Drafts lie beside the marker, where one that a killed process left is cheap to find."""
        root = Path(self._root)
        permissions = Permissions.inside(root)
        folders = [root / folder for folder in reversed(Path(name).parents)]
        with atomic(root / name, durable=True, within=root) as draft, open(draft, "xb", opener=private) as file:
            file.write(content)
            permissions.apply(draft)
            for folder in folders:
                if not folder.is_dir():
                    self._make_inside(folder, permissions)
        for folder in folders[:-1]:
            sync(folder)

    def _make_inside(self, folder: Path, permissions: Permissions) -> None:
        """It appears with its permissions, or a killed writer could leave one that other users cannot list."""
        try:
            with atomic(folder, within=Path(self._root)) as draft:
                draft.mkdir(FOLDER_MODE)
                permissions.apply(draft)
        except OSError:
            if not folder.is_dir():
                raise
