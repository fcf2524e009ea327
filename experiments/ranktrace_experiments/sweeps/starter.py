"""The configs and the sample data that `ranktrace init` writes."""

from __future__ import annotations

import json
from collections.abc import Iterable
from pathlib import Path

from ranktrace.internal import InputError
from ranktrace_evaluation.files import save
from ranktrace_experiments.demo.data import PAGES, labelled
from ranktrace_experiments.sweeps.config import schema_text

_QUESTIONS = 100
_HEAD = """\
# yaml-language-server: $schema=sweep.schema.json
# The sample is the wiki of an invented shop. For your own data, name a BEIR folder, or files like those in sample/.
dataset: sample
metrics: [ndcg@10, recall@10]
"""
_WITHOUT_MODELS = """
stages:
  bm25: {type: bm25, k: 100}
  titles: {type: bm25, fields: title}
  rrf: {type: rrf}
  chunks: {type: chunk, size: 20, overlap: 5}

pipelines:
  - [[bm25, titles], rrf]  # The inner list is parallel lanes.
  - [chunks, bm25]

grid:
  chunks.size: [10, 20]

ablations: all  # Also run each pipeline without any of its stages.
"""
_WITH_MODELS = """
# These download two small models, and need: pip install "ranktrace[dense]"
stages:
  bm25: {type: bm25}
  dense: {type: dense, model: sentence-transformers/all-MiniLM-L6-v2}
  rrf: {type: rrf}
  rerank: {type: cross_encoder, model: cross-encoder/ms-marco-MiniLM-L6-v2, depth: 20}

pipelines:
  - [[bm25, dense], rrf, rerank]

ablations: all
"""


def write_starter(folder: Path) -> list[Path]:
    """It writes nothing if it would replace a file that holds something else."""
    questions = labelled(_QUESTIONS)
    texts = {
        "sweep.yaml": _HEAD + _WITHOUT_MODELS,
        "models.yaml": _HEAD + _WITH_MODELS,
        "sweep.schema.json": schema_text(),
        "sample/corpus.jsonl": _lines({"id": page.id, "title": page.title, "text": page.body} for page in PAGES),
        "sample/queries.jsonl": _lines(questions),
    }
    files = {folder / name: text for name, text in texts.items()}
    try:
        for path, text in files.items():
            if path.exists() and path.read_bytes() != text.encode():
                raise InputError(f"{path} exists, and is left as it is. Name another folder: ranktrace init FOLDER")
        (folder / "sample").mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{error.filename} cannot be written: {error.strerror}. Name another folder.") from None
    for path, text in files.items():
        save(path, [text])
    return list(files)


def _lines(records: Iterable[object]) -> str:
    return "".join(f"{json.dumps(record)}\n" for record in records)
