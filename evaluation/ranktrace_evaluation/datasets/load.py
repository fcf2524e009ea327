"""Finding a dataset's parts, and joining queries to their judgments."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from ranktrace._errors import InputError
from ranktrace_evaluation.datasets.files import reading, suffix
from ranktrace_evaluation.datasets.layouts import CORPUS, QRELS, QUERIES
from ranktrace_evaluation.datasets.model import Dataset, Source
from ranktrace_evaluation.datasets.problems import examples, refuse
from ranktrace_evaluation.datasets.qrels import Labels
from ranktrace_evaluation.datasets.queries import gather_queries
from ranktrace_evaluation.datasets.records import name_of, path_of, records
from ranktrace_evaluation.datasets.trees import TREE_SUFFIXES, SeveralValues, read_tree

_FORMATS = (".jsonl", ".tsv", ".parquet", ".csv", ".json", ".ndjson", ".yaml", ".yml", ".txt", ".trec", ".xml", "")
_LAYOUTS = (QUERIES, QRELS, CORPUS)


@dataclass(frozen=True, slots=True)
class Parts:
    queries: Source | None
    qrels: Source | None
    corpus: Source | None

    def no_judgments(self) -> str:
        if self.qrels is not None:
            return f"there are no judgments in {name_of(self.qrels, QRELS)}. {QRELS.hint}."
        assert self.queries is not None
        remedy = "Pass --qrels, or add `relevant_doc_ids`. For a model to label them, evaluate --include-unjudged."
        return f"there are no judgments in {name_of(self.queries, QUERIES)}. {remedy}"


def load_dataset(
    dataset: Source | None = None,
    *,
    queries: Source | None = None,
    qrels: Source | None = None,
    corpus: Source | None = None,
    split: str = "test",
    include_unjudged: bool = False,
) -> Dataset:
    """Read queries and judgments; the corpus is only located.

    `dataset` is a BEIR folder, a file or records with judgments inline, `beir/NAME` or `hf://OWNER/NAME`. A part that
    is named on its own replaces the dataset's. With `include_unjudged`, a query without judgments is kept, with none.
    """
    parts = locate(dataset, queries, qrels, corpus, split)
    if parts.queries is None and parts.qrels is None:
        raise InputError("no dataset was given. Pass --dataset, or --queries and --qrels.")
    labels = Labels(refuse)
    found = (
        {} if parts.queries is None else gather_queries(parts.queries, refuse, labels if parts.qrels is None else None)
    )
    if parts.qrels is not None:
        labels.read(parts.qrels)
    if include_unjudged:
        elsewhere = set(_in_other_splits(parts.qrels)) if qrels is None else set()
        for query in found.values():
            if query.text and query.id not in elsewhere:
                labels.grades.setdefault(query.id, {})
    if not labels.grades:
        raise InputError(parts.no_judgments())
    judged = tuple(query for query in found.values() if query.id in labels.grades and query.text)
    if parts.queries is not None and not judged:
        ids = f"Its ids look like {examples(found)}" if found else "It is empty"
        raise InputError(
            f"no judged query has a text in {name_of(parts.queries, QUERIES)}. {ids}; the judged ids look like "
            f"{examples(labels.grades)}. Use matching files, or another --split."
        )
    corpus_path = None if parts.corpus is None else path_of(parts.corpus)
    if corpus_path is not None:
        with reading(corpus_path):
            corpus_path.open("rb").close()
    unjudged = found.keys() - labels.grades.keys()
    if unjudged and qrels is None:
        unjudged.difference_update(_in_other_splits(parts.qrels))
    return Dataset(
        queries=judged,
        judgments=labels.grades,
        unjudged=len(unjudged),
        missing=tuple(query for query in labels.grades if query not in found or not found[query].text),
        corpus=corpus_path,
        # A corpus is read more than once, which a generator does not allow.
        corpus_source=corpus_path or (list(parts.corpus) if isinstance(parts.corpus, Iterator) else parts.corpus),
        evidence=labels.evidence,
    )


def _in_other_splits(qrels: Source | None) -> Iterator[str]:
    """A BEIR folder keeps the queries of all its splits in one file."""
    if not isinstance(qrels, Path) or qrels.parent.name != QRELS.sections[0]:
        return
    for file in qrels.parent.iterdir():
        if file != qrels and file.suffixes == qrels.suffixes:
            # A flaw in a split that is not used is no reason to stop.
            with contextlib.suppress(InputError):
                yield from (str(record.fields.get("query")) for record in records(file, QRELS, lambda problem: None))


def locate(
    dataset: Source | None, queries: Source | None, qrels: Source | None, corpus: Source | None, split: str
) -> Parts:
    if dataset is None:
        return Parts(queries, qrels, corpus)
    path = path_of(dataset)
    if path is not None and not os.path.exists(path):
        from ranktrace_evaluation.datasets.download import download

        path = download(str(dataset))
    if path is not None and path.is_dir():
        own = _folder(path, split, find_qrels=qrels is None)
        if own.queries is None and own.qrels is None and queries is None and qrels is None:
            raise InputError(f"{path} holds no queries.jsonl or qrels/{split}.tsv. Name a BEIR folder, or its files.")
    else:
        own = _single(dataset, path)
    return Parts(
        own.queries if queries is None else queries,
        own.qrels if qrels is None else qrels,
        own.corpus if corpus is None else corpus,
    )


def _single(dataset: Source, path: Path | None) -> Parts:
    """Queries with judgments inline, or a mapping with a section for each part."""
    tree: object = dataset
    if path is not None and suffix(path) in TREE_SUFFIXES:
        with contextlib.suppress(SeveralValues):
            tree = read_tree(path, QUERIES.max_bytes)
    keys = set(tree) if isinstance(tree, Mapping) and not set(tree).isdisjoint(QUERIES.sections) else set()
    return Parts(
        dataset, dataset if keys & set(QRELS.sections) else None, dataset if keys & set(CORPUS.sections) else None
    )


def _folder(folder: Path, split: str, *, find_qrels: bool) -> Parts:
    def part(stems: tuple[str, ...]) -> Path | None:
        """The part's file for this split, or else its only file."""
        splits = folder / stems[0]
        found = _file(splits, split) or _file(folder, f"{stems[0]}.{split}", f"{stems[0]}_{split}")
        if found is None and stems is not CORPUS.sections and splits.is_dir():
            present = ", ".join(sorted(file.name.partition(".")[0] for file in splits.iterdir())) or "none"
            raise InputError(f"{splits} has no split {split!r}. Choose one with --split; it has: {present}.")
        return found or _file(folder, *stems)

    parts = Parts(part(QUERIES.sections), part(QRELS.sections) if find_qrels else None, part(CORPUS.sections))
    if find_qrels and split != "test" and parts == Parts(*(_file(folder, *each.sections) for each in _LAYOUTS)):
        raise InputError(f"{folder} has no split {split!r}. Add qrels/{split}.tsv, or leave out --split.")
    return parts


def _file(folder: Path, *stems: str) -> Path | None:
    names = (f"{stem}{kind}{packed}" for stem in stems for kind in _FORMATS for packed in ("", ".gz"))
    return next((folder / name for name in names if os.path.isfile(folder / name)), None)
