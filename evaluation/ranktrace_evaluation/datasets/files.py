"""Opening users' files, within a size limit and with errors that name the cause."""

from __future__ import annotations

import contextlib
import gzip
import io
import stat
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from ranktrace.internal import InputError

MIB, GIB = 1 << 20, 1 << 30
MAX_SETTINGS = 16 * MIB
"""The default limit, for files that people type."""
MAX_LINE = 64 * MIB
_MAX_INFLATION = 200
"""Text compresses about tenfold."""


def suffix(path: Path) -> str:
    """The format's suffix, under any compression."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def in_units(size: int) -> str:
    return f"{size / GIB:.3g} GiB" if size >= GIB else f"{size / MIB:.4g} MiB"


def _too_large(path: Path, limit: int) -> InputError:
    return InputError(f"{path} is larger than the limit of {in_units(limit)}. Check that it is the right file.")


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Check the path.") from None
    except IsADirectoryError:
        raise InputError(f"{path} is a folder. Name a file in it.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} cannot be read: {error}. Check that it is whole and readable.") from None
    except MemoryError:
        raise InputError(f"{path} does not fit in the memory that is free. Use a smaller file.") from None


def checked_size(path: Path, limit: int) -> int:
    """The size of a regular file of at most `limit` bytes. Anything else is refused before it is opened."""
    with reading(path):
        status = path.stat()
        if stat.S_ISDIR(status.st_mode):
            raise IsADirectoryError
    # A pipe may never end, and would be empty when it is read a second time.
    if not stat.S_ISREG(status.st_mode):
        raise InputError(f"{path} is a pipe or a device. Save its content to a file, and name that.")
    if status.st_size > limit:
        raise _too_large(path, limit)
    return status.st_size


def check_unpacked(path: Path, size: int, unpacked: int, limit: int) -> None:
    """Refuse a file of `size` bytes that has given too many."""
    if unpacked > limit:
        raise _too_large(path, limit)
    if unpacked > max(MAX_LINE, size * _MAX_INFLATION):
        cause = f"unpacks to more than the limit of {_MAX_INFLATION} times its size"
        raise InputError(f"{path} {cause}. If it is the right file, save it as plain text.")


class _Metered(io.BufferedIOBase):
    """A file's bytes after decompression, counted as they are read."""

    def __init__(self, path: Path, file: io.BufferedIOBase, size: int, limit: int, longest_line: int) -> None:
        self.name, self._file, self._limit, self._longest_line = path, file, limit, longest_line
        self._size = size
        self._total = self._in_line = self._breaks = 0
        self.line = 1
        """The line on which the bytes that were read last begin."""

    def readable(self) -> bool:
        return True

    def read(self, size: int | None = -1) -> bytes:
        if size is not None and size >= 0:
            return self.read1(size)
        line, content = self._breaks + 1, b"".join(iter(self.read1, b""))
        self.line = line
        return content

    def read1(self, size: int = -1) -> bytes:
        chunk = self._file.read(MIB if size < 0 else size)
        self.line = self._breaks + 1
        self._breaks += chunk.count(b"\n")
        self._total += len(chunk)
        last = max(chunk.rfind(b"\n"), chunk.rfind(b"\r"))
        self._in_line = self._in_line + len(chunk) if last < 0 else len(chunk) - last - 1
        check_unpacked(self.name, self._size, self._total, self._limit)
        if self._in_line > self._longest_line:
            cause = f"this line is longer than the limit of {in_units(self._longest_line)}"
            raise InputError(f"{self.name}, line {self.line}: {cause}. Write one record a line.")
        return chunk


@contextlib.contextmanager
def open_text(path: Path, limit: int = MAX_SETTINGS, longest_line: int = MAX_LINE) -> Iterator[TextIO]:
    """UTF-8 text, to be read once from its start. `limit` is in bytes, and holds after decompression too."""
    size = checked_size(path, limit)
    with reading(path), gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        metered = _Metered(path, file, size, limit, longest_line)
        try:
            with io.TextIOWrapper(metered, encoding="utf-8-sig") as text:
                yield text
        except UnicodeDecodeError as error:
            line = metered.line + error.object.count(b"\n", 0, error.start)
            raise InputError(
                f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8 (in a spreadsheet, CSV UTF-8)."
            ) from None
