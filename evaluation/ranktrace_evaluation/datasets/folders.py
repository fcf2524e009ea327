"""A folder of text as a corpus."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ranktrace._errors import InputError
from ranktrace_evaluation.datasets.files import MAX_LINE, open_text
from ranktrace_evaluation.datasets.model import Document, Source
from ranktrace_evaluation.datasets.records import path_of

_TEXT_SUFFIXES = (".txt", ".md", ".markdown")


@dataclass(frozen=True)
class _Folder:
    """Its text and Markdown files, each a document whose id is its path in the folder."""

    root: Path

    def __iter__(self) -> Iterator[Document]:
        found = False
        for folder, folders, files in os.walk(self.root, onerror=_unreadable):
            folders[:] = sorted(name for name in folders if not name.startswith("."))
            for path in (Path(folder, name) for name in sorted(files) if not name.startswith(".")):
                if path.suffix.lower() in _TEXT_SUFFIXES:
                    found = True
                    with open_text(path, MAX_LINE) as text:
                        content = text.read()
                    yield Document(path.relative_to(self.root).as_posix(), text=content)
        if not found:
            raise InputError(f"{self.root} holds no .txt or .md file. Name a folder of them, or a corpus file.")


def _unreadable(error: OSError) -> None:
    raise InputError(f"{error.filename} cannot be read: {error.strerror}. Its documents would look deleted.")


def corpus_source(corpus: Source) -> Source:
    """What `read_corpus` takes, for a corpus that may be a folder."""
    path = path_of(corpus)
    if path is None or not path.is_dir():
        return corpus
    return path / "corpus.jsonl" if (path / "corpus.jsonl").is_file() else _Folder(path)
