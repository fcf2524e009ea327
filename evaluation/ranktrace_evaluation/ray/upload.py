"""Which of a project's files go to another node."""

from __future__ import annotations

import zipfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from pathspec import GitIgnoreSpec

from ranktrace.internal import InputError, spool_folder
from ranktrace_evaluation.datasets.files import open_text

MAX_BYTES = 100_000_000
MAX_FILES = 20_000
_LEFT_OUT = (".*", "*.env", "*.pem", "*.key", "*.duckdb*", "__pycache__/", "node_modules/")
_ENVIRONMENTS = ("pyvenv.cfg", "conda-meta")

_Rules = Sequence[tuple[Path, GitIgnoreSpec]]
"""Each with the folder that its patterns start from. The first to match a path decides."""


def pack(folder: Path, store: str | None, archive: Path) -> None:
    """Write the folder's files to a zip archive, without those of the store at `store`."""
    paths, sizes = [], Counter[str]()
    own = [(folder, _listed(folder / ".rayignore")), (folder, GitIgnoreSpec.from_lines(_LEFT_OUT))]
    total = 0
    try:
        for path in _files(folder, own, (), store):
            paths.append(path)
            total += (size := path.stat().st_size)
            sizes[path.relative_to(folder).parts[0]] += size
            if total > MAX_BYTES or len(paths) > MAX_FILES:
                limit = f"{MAX_BYTES // 10**6} MB" if total > MAX_BYTES else f"{MAX_FILES:,} files"
                culprit = sizes.most_common(1)[0][0] if total > MAX_BYTES else path.relative_to(folder).parts[0]
                raise InputError(
                    f"--ray sends {folder} to each node, and it has over {limit}. List what the pipeline does not "
                    f"read, such as {culprit}, in a .rayignore file there; put large files where every node finds them."
                )
        with zipfile.ZipFile(archive, "w", strict_timestamps=False) as zipped:
            for path in paths:
                zipped.write(path, path.relative_to(folder))
    except OSError as error:
        raise InputError(
            f"--ray cannot send {error.filename}: {error.strerror}. List it in {folder / '.rayignore'}."
        ) from None


def _files(folder: Path, own: _Rules, gits: _Rules, store: str | None) -> Iterator[Path]:
    gits = [(folder, _listed(folder / ".gitignore")), *gits]
    for path in sorted(folder.iterdir()):
        if _ignored(path, [*own, *gits]) or (store and _of_store(path, store)):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and not path.is_symlink() and not any((path / mark).exists() for mark in _ENVIRONMENTS):
            yield from _files(path, own, gits, store)


def _of_store(path: Path, store: str) -> bool:
    """A file's lock and owner's key are named after it. A folder, whose name ends in a separator, has only a spool."""
    return path in (Path(store), spool_folder(Path(store))) or str(path).startswith(f"{store}.")


def _ignored(path: Path, rules: _Rules) -> bool:
    slash = "/" if path.is_dir() else ""
    verdicts = (spec.check_file(path.relative_to(start).as_posix() + slash).include for start, spec in rules)
    return next((verdict for verdict in verdicts if verdict is not None), False)


def _listed(file: Path) -> GitIgnoreSpec:
    lines: list[str] = []
    if file.is_file():
        with open_text(file) as text:
            lines = text.read().splitlines()
    try:
        return GitIgnoreSpec.from_lines(lines)
    except ValueError as error:
        raise InputError(f"{file} says what --ray leaves out, and cannot be read: {error}. Correct it.") from None
