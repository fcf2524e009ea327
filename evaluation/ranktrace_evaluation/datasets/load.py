"""Loading a dataset: finding its parts, reading its queries, and joining them to their judgments."""

from __future__ import annotations

import contextlib
import os
import re
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from ranktrace.internal import InputError
from ranktrace_evaluation.datasets import fields as _fields
from ranktrace_evaluation.datasets.columns import SHEET, ColumnNames, Columns, GradeWords
from ranktrace_evaluation.datasets.corpus import named_corpus
from ranktrace_evaluation.datasets.fields import CORPUS, QRELS, QUERIES, Layout, bare, fields_of
from ranktrace_evaluation.datasets.files import checked_size, reading, suffix
from ranktrace_evaluation.datasets.model import (
    Dataset,
    Problem,
    Query,
    Report,
    Source,
    examples,
    passed_over,
    refuse,
    shown,
)
from ranktrace_evaluation.datasets.passages import with_passage_labels
from ranktrace_evaluation.datasets.qrels import QrelsReader, excluded_ids
from ranktrace_evaluation.datasets.records import Record, name_of, path_of, record_of, records
from ranktrace_evaluation.datasets.splits import DEFAULT_SPLIT, Split
from ranktrace_evaluation.datasets.trees import TREE_SUFFIXES, SeveralValues, read_tree
from ranktrace_evaluation.datasets.workbook import WORKBOOK_SUFFIXES, sheet_names

_LIKE_A_LABEL = re.compile(
    r"relevan|^gold(?!(en)?answers?$)|qrel|judge?ment|^(exclu|ignor)|^(hard)?(positive|negative)|^(pos|neg|filter|grades?|reviewstatus)$"
    r"|^(ratings?|stars)$"
    r"|^(?!retrieved).*(doc|document|passage|chunk|context|corpus)ids?$|pids$"
    r"|^(expected|groundtruth|reference).*(ids?|docs?)$"
)
_LIKE_AN_ID = re.compile(r"id$|^(no|nr|num|number|key|idx|index|column1)$")


_FORMATS = (
    ".jsonl",
    ".tsv",
    ".parquet",
    ".csv",
    ".json",
    ".ndjson",
    ".yaml",
    ".yml",
    ".txt",
    ".trec",
    ".xml",
    ".xlsx",
    "",
)
_LAYOUTS = (QUERIES, QRELS, CORPUS)
_MAX_WARNINGS = 10


@dataclass(frozen=True, slots=True)
class Parts:
    queries: Source | None
    qrels: Source | None
    corpus: Source | None
    unread: tuple[Path, ...] = ()
    """Files of a folder that have the name of its judgments or queries, in another format."""
    own_qrels: bool = False
    """Whether the judgments are the dataset's, and were not named on their own."""
    columns: Columns = field(default_factory=Columns)
    split: Split = field(default_factory=Split)

    def documents(self) -> Source | None:
        """The corpus in a form that can be read more than once, which a generator cannot."""
        if self.corpus is None:
            return None
        corpus = list(self.corpus) if isinstance(self.corpus, Iterator) else path_of(self.corpus) or self.corpus
        return named_corpus(corpus, self.columns.given)

    def keep_split(self, found: Mapping[str, Query], labels: QrelsReader) -> None:
        """Once the files are read: the judgments of another split's queries go with them."""
        self.split.check_found()
        for query in self.split.left_out["queries"] - found.keys():
            labels.grades.pop(query, None)
            labels.evidence.pop(query, None)

    def gather_queries(self, labels: QrelsReader) -> dict[str, Query]:
        for file in self.unread:
            labels.report(passed_over(file.name, "this is not read, since another file has its name. Keep one"))
        if self.queries is None:
            return {}
        return gather_queries(self.queries, self.columns, labels.report, labels, inline=self.qrels is None)

    def no_judgments(self, found: Mapping[str, Query]) -> str:
        if self.qrels is not None:
            return f"there are no judgments in {name_of(self.qrels, QRELS)}. {QRELS.hint}."
        assert self.queries is not None
        remedy = "Pass --qrels, or add `relevant_doc_ids`."
        if (path := path_of(self.queries)) and suffix(path) in WORKBOOK_SUFFIXES:
            remedy += " If they are on another sheet, add `--column qrels.sheet=NAME`."
        if others := next((list(query.metadata) for query in found.values() if query.metadata), None):
            listed = QUERIES.example(["relevant"], others)
            rows = QRELS.example(["document", "grade"][: len(others)], others)
            remedy = (
                f"Pass --qrels, or say which of {examples(others, 8)} hold them: as in `{rows}` for one judgment a "
                f"row, or `{listed}` for a list of ids."
            )
        remedy += " For a model to label them, evaluate --include-unjudged."
        return f"there are no judgments in {name_of(self.queries, QUERIES)}. {remedy}"


def load_dataset(
    dataset: Source | None = None,
    *,
    queries: Source | None = None,
    qrels: Source | None = None,
    corpus: Source | None = None,
    split: str = "test",
    include_unjudged: bool = False,
    columns: ColumnNames | None = None,
    grades: GradeWords | None = None,
) -> Dataset:
    """Read queries and judgments; the corpus is only located.

    `dataset` is a BEIR folder, a file or records with judgments inline, `beir/NAME` or `hf://OWNER/NAME`. A part that
    is named on its own replaces the dataset's. With `include_unjudged`, a query without judgments is kept, with none.
    `columns` says which column holds a field, as in `{"doc_id": "sku"}`, and `grades` turns words into numbers.
    `split` names a folder's files, or the rows to keep, as in `test,locale=us`.
    """
    parts = locate(dataset, queries, qrels, corpus, split, Columns(columns, grades))
    loaded = load_parts(parts, include_unjudged=include_unjudged)
    parts.columns.check_found()
    return loaded


def load_parts(parts: Parts, *, include_unjudged: bool) -> Dataset:
    if parts.queries is None and parts.qrels is None:
        raise InputError("no dataset was given. Pass --dataset, or --queries and --qrels.")
    warnings: list[str] = []
    labels = QrelsReader(_loading(parts, warnings), layout=parts.columns.qrels, split=parts.split)
    found = parts.gather_queries(labels)
    if parts.qrels is not None:
        labels.read(parts.qrels)
    parts.keep_split(found, labels)
    if include_unjudged:
        elsewhere = set(_in_other_splits(parts))
        for query in found.values():
            if query.text and query.id not in elsewhere:
                labels.grades.setdefault(query.id, {})
    if not labels.grades:
        raise InputError(" ".join([parts.no_judgments(found), *warnings[:1]]))
    judged = tuple(query for query in found.values() if query.id in labels.grades and query.text)
    if 0 < (by_text := sum(bool(query.relevant_passages) for query in judged)) < sum(map(bool, labels.grades.values())):
        warnings.append(f"{by_text:,} of the queries are judged by passages of text, and the others by ids.")
    splits = {str(query.metadata["split"]) for query in judged if "split" in query.metadata}
    if len(splits) > 1 and not parts.split.reads("split"):
        cause = "the queries are of several splits. Add `--split split=test` for one, or `--split 'split=*'` for all."
        if parts.qrels is None and labels.rows:
            raise InputError(cause)
        warnings.append(f"{cause} All are scored now.")
    if parts.queries is not None and not judged:
        ids = f"Its ids look like {examples(found)}" if found else "It is empty"
        raise InputError(
            f"no judged query has a text in {name_of(parts.queries, QUERIES)}. {ids}; the judged ids look like "
            f"{examples(labels.grades)}. Use matching files or another --split, or name the ids' column with "
            "`--column queries.query_id=NAME` or `--column qrels.query_id=NAME`."
        )
    corpus_path = None if parts.corpus is None else path_of(parts.corpus)
    if corpus_path is not None:
        with reading(corpus_path):
            checked_size(corpus_path, CORPUS.max_bytes)
            corpus_path.open("rb").close()
    unjudged = found.keys() - labels.grades.keys()
    if unjudged:
        unjudged.difference_update(_in_other_splits(parts))
    return Dataset(
        queries=judged,
        judgments=labels.grades,
        unjudged=len(unjudged),
        missing=tuple(query for query in labels.grades if query not in found or not found[query].text),
        corpus=corpus_path,
        corpus_source=parts.documents(),
        evidence=labels.evidence,
        excluded={query: frozenset(ids) for query, ids in labels.excluded.items() if ids and query in labels.grades},
        warnings=tuple(warnings),
    )


def _loading(parts: Parts, warnings: list[str]) -> Report:
    """Stops at an error, and adds the first few things that are passed over to `warnings`."""
    paths = [path for part in (parts.queries, parts.qrels) if part is not None and (path := path_of(part))]

    def report(problem: Problem) -> None:
        refuse(problem)
        if problem.kind == "passed_over" and len(warnings) < _MAX_WARNINGS:
            message = problem.message
            # A run keeps its warnings, and holds no absolute path.
            for path in paths:
                message = message.replace(f"{path},", f"{path.name},", 1)
            warnings.append(message)
        elif problem.kind == "passed_over" and len(warnings) == _MAX_WARNINGS:
            warnings.append("more was passed over in the dataset. `ranktrace validate` lists it.")

    return report


def _in_other_splits(parts: Parts) -> Iterator[str]:
    """A BEIR folder keeps the queries of all its splits in one file."""
    yield from parts.split.left_out["qrels"]
    qrels, layout = parts.qrels, parts.columns.qrels
    if not parts.own_qrels or not isinstance(qrels, Path) or qrels.parent.name != QRELS.sections[0]:
        return
    for file in qrels.parent.iterdir():
        if file != qrels and file.suffixes == qrels.suffixes:
            # A flaw in a split that is not used is no reason to stop.
            with contextlib.suppress(InputError):
                yield from (str(record.fields.get("query")) for record in records(file, layout, lambda _: None))


def locate(
    dataset: Source | None,
    queries: Source | None,
    qrels: Source | None,
    corpus: Source | None,
    split: str,
    columns: Columns | None = None,
) -> Parts:
    columns = columns or Columns()
    path = None if dataset is None else path_of(dataset)
    chosen = Split(split, of_folder=path is not None and not os.path.isfile(path))
    if dataset is None:
        return Parts(queries, qrels, corpus, columns=columns, split=chosen)
    if path is not None and not os.path.exists(path):
        from ranktrace_evaluation.datasets.download import download

        path = download(str(dataset))
    if path is not None and path.is_dir():
        own = _folder(path, chosen.name, find_qrels=qrels is None)
        if own.queries is None and own.qrels is None and queries is None and qrels is None:
            raise InputError(
                f"{path} holds no queries.jsonl or qrels/{chosen.name}.tsv. Name a BEIR folder, or its files."
            )
    else:
        own = _single(dataset, path, columns)
    return Parts(
        own.queries if queries is None else queries,
        own.qrels if qrels is None else qrels,
        own.corpus if corpus is None else corpus,
        tuple(_namesakes(own, queries, qrels)) if path is not None and path.is_dir() else (),
        own_qrels=qrels is None,
        columns=columns,
        split=chosen,
    )


def _namesakes(own: Parts, queries: Source | None, qrels: Source | None) -> Iterator[Path]:
    for file, named in ((own.queries, queries), (own.qrels, qrels)):
        if isinstance(file, Path) and named is None:
            stem = file.name.removesuffix(".gz").removesuffix(suffix(file))
            yield from (other for other in _files(file.parent, stem) if other != file)


def _single(dataset: Source, path: Path | None, columns: Columns) -> Parts:
    """Queries with judgments inline, or a mapping or workbook with a section for each part."""
    tree: object = dataset
    if path is not None and suffix(path) in TREE_SUFFIXES:
        with contextlib.suppress(SeveralValues):
            tree = read_tree(path, QUERIES.max_bytes)
    elif path is not None and suffix(path) in WORKBOOK_SUFFIXES and checked_size(path, QUERIES.max_bytes):
        tree = dict.fromkeys(name.strip().lower() for name in sheet_names(path))
    keys = set(tree) if isinstance(tree, Mapping) and not set(tree).isdisjoint(QUERIES.sections) else set()
    keys.update(part for part in ("qrels", "corpus") if f"{part}.{SHEET}" in columns.given)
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
    unsplit = [_file(folder, *each.sections) for each in _LAYOUTS]
    if find_qrels and split != DEFAULT_SPLIT and [parts.queries, parts.qrels, parts.corpus] == unsplit:
        raise InputError(f"{folder} has no split {split!r}. Add qrels/{split}.tsv, or leave out --split.")
    return parts


def _file(folder: Path, *stems: str) -> Path | None:
    return next(_files(folder, *stems), None)


def _files(folder: Path, *stems: str) -> Iterator[Path]:
    names = (f"{stem}{kind}{packed}" for stem in stems for kind in _FORMATS for packed in ("", ".gz"))
    return (folder / name for name in names if os.path.isfile(folder / name))


def read_queries(source: Source, *, columns: ColumnNames | None = None) -> list[Query]:
    """Every query, judged or not, in order. `columns` is as for `load_dataset`."""
    named = Columns(columns)
    found = list(gather_queries(source, named, refuse, None).values())
    named.check_found(named.queries)
    return found


def gather_queries(
    source: Source, columns: Columns, report: Report, labels: QrelsReader | None, *, inline: bool = True
) -> dict[str, Query]:
    """The queries by id. Excluded ids go to `labels`, and so do judgments beside them, unless `inline` is false."""
    found: dict[str, Query] = {}
    ids: dict[str, str] = {}
    remarked: set[str | None] = set()
    previous: Query | None = None
    for position, record in enumerate(records(source, columns.queries, report), 1):
        if len(found) > QUERIES.max_records:
            raise QUERIES.too_many(name_of(source, QUERIES))
        if labels is not None and labels.split.leaves_out(record):
            continue
        try:
            if (row := _judgment_row(record, columns.qrels)) is not None:
                query = _judged_query(record, row, found, ids)
                if labels is not None and inline:
                    labels.add_row(query.id, row)
                    labels.excluded.setdefault(query.id, set()).update(query.excluded_ids)
                for cause in _unused(record, query, remarked, inline):
                    report(passed_over(record.where, cause))
                continue
            query = _query(record, str(position) if inline else None)
            query = with_passage_labels(query, record, labels, inline=inline)
            for cause in _unused(record, query, remarked, inline):
                report(passed_over(record.where, cause))
            unnumbered = "id" not in record.fields and record.layout.is_told("relevant")
            if unnumbered and ids.setdefault(query.text, query.id) != query.id:
                remedy = "For one judgment a row, give `--column doc_id=NAME` in place of `relevant_doc_ids`"
                raise ValueError(f"the query {shown(query.text)} is repeated. {remedy}")
            above, previous = previous, query
            in_rows = inline and record.in_cells and "relevant" in record.fields and "id" not in record.fields
            if in_rows and above and query.text and replace(above, id=query.id) == query:
                key = next(key for key, name in record.names.items() if name == "relevant")
                remedy = f"For one judgment a row, add `{QRELS.option('document', key)}`; or list its ids in one cell"
                raise ValueError(f"the query {shown(query.text)} is repeated. {remedy}")
            first = found.setdefault(query.id, query)
            if first is not query:
                same = _asked(first) == _asked(query)
                repeated = "is repeated. Remove one, or if each row judges a document, name its column with --column"
                cause = repeated if same else "is used for two different queries. Rename one"
                report(record.problem("duplicate_query", f"the query id {shown(query.id)} {cause}", warning=same))
            elif not query.text:
                cause = f"query {shown(query.id)} has no text. Add it, or remove the query"
                report(record.problem("empty_query", cause, warning=True))
            if labels is not None and query.excluded_ids:
                labels.excluded.setdefault(query.id, set()).update(query.excluded_ids)
            if labels is not None and inline and "relevant" in record.fields:
                labels.add_inline(query.id, record)
        except InputError:
            raise
        except ValueError as error:
            report(record.problem("malformed", error))
    named_by_text = [query.id for query in found.values() if query.id == query.text]
    if alike := len(named_by_text) - len({bare(unicodedata.normalize("NFKC", id)) for id in named_by_text}):
        path = path_of(source)
        cause = f"{alike:,} of the queries differ from another only in case or punctuation, and are kept apart"
        report(passed_over(path.name if path else "the queries given", cause))
    if labels is not None:
        labels.finish()
    return found


def _judgment_row(record: Record, layout: Layout) -> Record | None:
    """The judgment in a file that has one a row, each with its query's text, as Quepid's and ESCI's do."""
    row = dict(record.rest)
    for key, name in record.names.items():
        if name == "relevant":
            if bare(str(key)) != "relevant" and not layout.is_named("document", key):
                return None
            row[key] = record.fields[name]
    keys = {name: key for key, name in fields_of(layout, tuple(row)).items()}
    if "document" not in keys or not ("grade" in keys or layout.is_told("grade") or layout.is_told("document")):
        return None
    return record_of(layout, record.origin, record.number, row, in_cells=record.in_cells)


def _judged_query(record: Record, row: Record, found: dict[str, Query], ids: dict[str, str]) -> Query:
    """Add the query of a row of judgments to `found`. Its metadata is what all its rows agree on."""
    text = _fields.text(record.fields.get("text"), "query text").strip()
    query = _query(replace(record, rest=row.rest), text)
    if "id" not in record.fields:
        query = replace(query, id=ids.setdefault(_fields.evened(text), query.id))
    first, keys = found.get(query.id, query), {name: key for key, name in record.names.items()}
    if not query.text:
        raise ValueError("the query's text is missing. Write it in every row")
    if _asked(first) != _asked(query):
        raise ValueError(f"the query id {shown(query.id)} is used for two different queries. Rename one")
    unsure = bare(str(keys.get("id"))) == "id" and not record.layout.is_named("id", keys["id"])
    if unsure and ids.setdefault(query.text, query.id) != query.id:
        choice = record.layout.choice("id", keys["id"], keys["text"])
        raise ValueError(f"{shown(keys['id'])} may number the rows, or be the query's id. {choice}")
    shared = {name: value for name, value in first.metadata.items() if query.metadata.get(name) == value}
    found[query.id] = replace(first, metadata=shared)
    return query


def _asked(query: Query) -> object:
    return _fields.evened(query.text), query.filters, query.metadata.get("time_anchor"), query.relevant_passages


def _unused(record: Record, query: Query, remarked: set[str | None], inline: bool) -> Iterator[str]:
    """What looks like a label or an id, and is not read as one. Each name is remarked on once."""
    if str(query.metadata.get("status")).lower() == "rejected" and "status=rejected" not in remarked:
        remarked.add("status=rejected")
        yield "a query's 'status' is kept as metadata, so a rejected query is scored. Remove it to leave it out"
    for name in query.metadata:
        if name not in remarked:
            remarked.add(name)
            if _LIKE_A_LABEL.search(bare(name)):
                meant = "excluded" if re.match("exclu|ignor", bare(name)) else "relevant"
                remedy = f"If it lists the {meant} ids, add `{record.layout.option(meant, name)}`"
                if (of_a_row := fields_of(QRELS, (name,)).get(name)) in ("document", "grade"):
                    remedy = f"If each row is a judgment, add `{QRELS.option(of_a_row, name)}`"
                yield f"{shown(name)} is kept as metadata, and changes no score. {remedy}"
            elif "id" not in record.fields and _LIKE_AN_ID.search(bare(name)):
                remedy = f"If it is their id, add `{record.layout.option('id', name)}`"
                yield f"the queries have no id, and {shown(name)} is metadata. {remedy}"
    if not inline and "relevant" in record.fields and None not in remarked:
        remarked.add(None)
        yield "the judgments beside the queries are not read, since the qrels replace them"


def _is_only_asked(record: Record, otherwise: str | None) -> bool:
    """Such a query's text is its id, so that labels made for it later still find it when the list is edited."""
    asked = record.fields.keys() <= {"text", "metadata", "filters", "time_anchor", "excluded"}
    # Where qrels have to be matched, another column may well be the id.
    return asked and (otherwise is not None or not record.rest)


def _query(record: Record, otherwise: str | None) -> Query:
    """`otherwise` is its id if the record has none. It is None where ids have to match those of another file."""
    fields = record.fields
    if "text" not in fields:
        others = f" among {examples(record.rest, 6)}" if record.rest else ""
        raise ValueError(f"there is no query text{others}. {record.layout.remedy(['text'], record.rest)}")
    if "id" in fields:
        query_id = record.identifier("id", "query id")
    elif any(record.layout.is_named("id", key) for key in record.names) or _is_only_asked(record, otherwise):
        query_id = record.identifier("text", "query text")
    elif otherwise is not None:
        query_id = otherwise
    else:
        remedy = record.layout.remedy(["id"], [*record.rest, *record.names])
        raise ValueError(f"the query id is missing, so no judgment can be matched to it. {remedy}")
    # The explorer's export marks these. Run as they are, they would score a search that nobody made.
    if record.rest.get("redacted") is True:
        raise ValueError(
            f"redaction changed the text of query {shown(query_id)}. "
            "Restore the text and set `redacted` to false, or remove the query"
        )
    metadata = record.metadata()
    if not _fields.is_blank(fields.get("time_anchor")):
        metadata["time_anchor"] = _fields.plain(fields["time_anchor"])
    text = _fields.text(fields["text"], "query text")
    return Query(query_id, text if text.strip() else "", metadata, _filters(record), tuple(excluded_ids(record)))


def _filters(record: Record) -> dict[str, object]:
    """A plain value, in a column that the user named as the filters, is one filter under that column's name."""
    value, column = record.fields.get("filters"), record.layout.named.get("filters")
    written_out = isinstance(value, Mapping) or (isinstance(value, str) and value.lstrip().startswith(("{", "[")))
    if column and not written_out and not _fields.is_blank(value):
        return {column: _fields.plain(value)}
    return _fields.mapping(value, "filters")
