"""Reading a run file. Lines are split and kept in Arrow; only the query that is asked for becomes Python objects."""

from __future__ import annotations

import os
import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ranktrace.internal import InputError
from ranktrace_evaluation.datasets import model
from ranktrace_evaluation.datasets.columns import ColumnNames, Columns
from ranktrace_evaluation.datasets.delimited import check_title, has_header, head_of
from ranktrace_evaluation.datasets.fields import QUERIES, RUN, Layout, bare, is_blank
from ranktrace_evaluation.datasets.files import open_text, suffix
from ranktrace_evaluation.datasets.model import Problem, examples, passed_over, shown
from ranktrace_evaluation.datasets.records import Record, records

_BLOCK = 1 << 20
_PARSERS = 2
"""Threads. numpy and Arrow do the work, and let go of the interpreter."""
_HEAD_LINES = 10
_RECORDS = (".parquet", ".jsonl", ".ndjson", ".json", ".xlsx", ".xlsm", ".xls", ".ods")
_RESULT = re.compile(r"\s*\S+\s+\S+\s+\S+\s+[0-9]+\s+[-+.]?[0-9]")
_NEARLY = re.compile(r"\s*\S+\s+Q?0\s+(?!\S+\s+rank\s+score)|\s*(\S+\s+){3}[0-9]+\s+\S+\s+\S+\s*$", re.IGNORECASE)
_CELLS = re.compile(r'[^\s,;]+[,;]\s*\S|\s*"')
_FORM = "Each line is `query Q0 document rank score tag`, or each is `query document rank [score]`; ids hold no spaces"
_OTHER = "Number other columns, as in `--column run.query_id=1 --column run.doc_id=2 --column rank=3`"
_SHORT = {
    mark: re.compile(rf"[^{mark}]+{mark}[^{mark}]+({mark} *[-+]?[0-9][-+.,0-9eE]* *){{1,2}}[{mark}\s]*")
    for mark in "\t;, "
}
"""MS MARCO's and ColBERT's lines, by their separator."""
_TOP_GRADE = 4
_BESIDE = {"query", "question", "text", "title", "metadata", "docid"}
_NUMBER = r"(?i)^[-+]?(([0-9]+[.,]?[0-9]*|[.,][0-9]+)(e[-+]?[0-9]+)?|inf(inity)?)$"


class TrecRanking(NamedTuple):
    ids: list[str]
    scores: Sequence[float | None]
    """None where the file has only ranks."""


class TrecRun(Mapping[str, TrecRanking]):
    """Query id, in order of first appearance, to its ranking in trec_eval's order: score, then id, both descending."""

    def __init__(self, pieces: dict[str, list[Any]], warnings: Sequence[str] = (), *, scored: bool = True) -> None:
        """Where there are no scores, the pieces have the negated ranks in their place."""
        self._pieces, self._scored = pieces, scored
        self.warnings = warnings
        """What the file holds that was passed over."""

    def __iter__(self) -> Iterator[str]:
        return iter(self._pieces)

    def __len__(self) -> int:
        return len(self._pieces)

    def __contains__(self, query: object) -> bool:
        return query in self._pieces

    def __getitem__(self, query: str) -> TrecRanking:
        batch = self._sorted(query)
        scores = batch["score"].to_numpy().tolist() if self._scored else [None] * len(batch)
        return TrecRanking(batch["id"].to_pylist(), scores)

    def ids(self, query: str) -> list[str]:
        """A ranking without its scores."""
        return list(self._sorted(query)["id"].to_pylist())

    def has_prefix(self, prefix: str) -> bool:
        """Whether any document's id starts so."""
        ids = pa.chunked_array([piece["id"] for pieces in self._pieces.values() for piece in pieces])
        return bool(pc.any(pc.starts_with(ids, prefix)).as_py())

    def _sorted(self, query: str) -> Any:
        pieces = self._pieces[query]
        batch = pieces[0] if len(pieces) == 1 else _joined(pieces)
        scores = batch["score"].to_numpy()
        if (scores[1:] < scores[:-1]).all():
            return batch
        return batch.sort_by([("score", "descending"), ("id", "descending")])


def _joined(batches: list[Any]) -> Any:
    return pa.RecordBatch.from_struct_array(pa.concat_arrays([batch.to_struct_array() for batch in batches]))


class _Unused:
    """Watches what has no effect on a ranking (ranks, tags, titles, other columns) for signs that it should have."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._said: list[str] = []
        self._rising = False
        self.falling = False
        """Whether a score has been seen to fall as the rank grows."""
        self.tags: set[str] = set()
        self.columns: dict[Any, None] = {}
        self.scored = True
        self.assumed: int | str | None = None
        """What has to bear out a guess at its meaning: the width of a table with no header, or a column's name."""
        self.order: int | str | None = None
        """The column of the scores, unless the user or TREC's format says that they overrule the ranks."""

    def report(self, problem: Problem) -> None:
        model.refuse(problem)
        if len(self._said) < _HEAD_LINES:
            # A run keeps its warnings, and holds no absolute path.
            self._said.append(problem.message.replace(str(self._path), self._path.name, 1))

    def compare(self, queries: Any, ranks: Any, scores: Any) -> None:
        """Ranks, as text, with their scores."""
        whole = pc.match_substring_regex(ranks, r"^[0-9]{1,15}(\.0*)?$")
        owner, score = queries.indices.filter(whole).to_numpy(), scores.filter(whole).to_numpy()
        rank = ranks.filter(whole).cast("float64").to_numpy()
        order = np.lexsort((rank, owner))
        owner, rank, score = owner[order], rank[order], score[order]
        steps = (owner[1:] == owner[:-1]) & (rank[1:] > rank[:-1])
        # Only ever set, as several threads compare at once.
        if (steps & (score[1:] > score[:-1])).any():
            self._rising = True
        if (steps & (score[1:] < score[:-1])).any():
            self.falling = True

    @property
    def reversed(self) -> bool:
        return self._rising and not self.falling

    def __iter__(self) -> Iterator[str]:
        yield from self._said
        if self.reversed:
            yield (
                f"{self._path.name}: the ranks are in the reverse order of the scores. Results are ordered by score, "
                "highest first. If the scores are distances, add `--column score=` to use the ranks."
            )
        if len(self.tags) > 1:
            yield (
                f"{self._path.name}: the results have more than one tag or system name, and are scored as one run. "
                "If they come from several systems, give each its own file."
            )
        if self.columns:
            order, unread = "score" if self.scored else "rank", examples(self.columns, 6)
            yield f"{self._path.name}: results are ordered by their {order} alone. Not read: {unread}."


def read_trec_run(path: str | os.PathLike[str], *, columns: ColumnNames | None = None) -> TrecRun:
    """Read TREC's, MS MARCO's or ColBERT's lines, a table, or `{query: {document: score}}`.

    As in trec_eval, rank has no effect where there are scores. `columns` is as for `load_dataset`.
    """
    named = Columns(columns)
    run = read_run(path, named.run)
    named.check_found(named.run)
    return run


def read_run(path: str | os.PathLike[str], layout: Layout) -> TrecRun:
    path = Path(path).expanduser()
    codes: dict[str, int] = {}
    blocks, owners, results = [], [], 0
    unused = _Unused(path)
    for queries, batch in _blocks(path, layout, unused):
        if (results := results + len(batch)) > RUN.max_records:
            raise RUN.too_many(str(path))
        known = np.array([codes.setdefault(name, len(codes)) for name in queries.dictionary.to_pylist()], np.int32)
        if len(codes) > QUERIES.max_records:
            raise QUERIES.too_many(str(path))
        blocks.append(batch)
        owners.append(known[queries.indices.to_numpy()])
    if not codes:
        raise InputError(f"{path} is empty: it holds no results. {_FORM}.")
    if any((owner[1:] < owner[:-1]).any() for owner in owners):
        # Queries are interleaved, and a piece for every stretch of lines would be an object a line.
        owner = np.concatenate(owners)
        order = np.argsort(owner, kind="stable")
        blocks, owners = [_joined(blocks).take(order)], [owner[order]]
    names = list(codes)
    pieces: dict[str, list[Any]] = {name: [] for name in names}
    for batch, owner in zip(blocks, owners, strict=True):
        starts = np.flatnonzero(np.diff(owner, prepend=-1)).tolist()
        for start, end in zip(starts, [*starts[1:], len(owner)], strict=False):
            pieces[names[owner[start]]].append(batch.slice(start, end - start))
    if unused.assumed is not None and (doubt := _doubt(unused.assumed, pieces, layout)):
        raise InputError(f"{path}: {doubt}.")
    if unused.reversed and unused.order:
        raise InputError(
            f"{path}: the ranks are in the reverse order of the scores. If the scores are distances, add "
            f"`--column score=` to use the ranks; if higher is better, add `{layout.option('score', unused.order)}`."
        )
    return TrecRun(pieces, tuple(unused), scored=unused.scored)


def _doubt(assumed: int | str, pieces: dict[str, list[Any]], layout: Layout) -> str | None:
    """Why numbers that nothing names may not be what they were read as: ranks, scores and grades look alike."""
    name = "rank" if assumed == 4 else "score"
    lists = {query: np.concatenate([piece[name].to_numpy() for piece in own]) for query, own in pieces.items()}
    judgments = "Give judgments as --qrels"

    def counts(numbers: NDArray[Any], start: int = 1) -> bool:
        return bool((numbers == np.arange(start, len(numbers) + start)).all())

    if assumed == "rank":
        twice = next((query for query, ranks in lists.items() if len(np.unique(ranks)) < len(ranks)), None)
        remedy = "Add `--column score=rank` if higher is better, or `--column rank=rank` if lower is"
        return twice and f"query {shown(twice)} has a rank twice, so these may not be ranks. {remedy}"
    if assumed == "score":
        every = np.concatenate(list(lists.values()))
        tied = any(len(np.unique(each)) < len(each) for each in lists.values()) or (1 == len(set(every)) < len(every))
        if tied and np.isin(every, range(-1, _TOP_GRADE + 1)).all():
            remedy = f"{judgments}. For a run, add `{layout.option('score', 'score')}`"
            return f"its scores are a few small whole numbers, as the grades in BEIR's judgments are. {remedy}"
        return None
    if assumed == "value":
        every = np.concatenate(list(lists.values()))
        ranks = any(all(counts(np.sort(each), start) for each in lists.values()) for start in (0, 1))
        ranks = ranks and any((np.diff(each) > 0).any() for each in lists.values())
        tied_or_alone = len(every) == len(lists) or any(len(np.unique(each)) < len(each) for each in lists.values())
        if (every == every.round()).all() and (ranks or (abs(every).max() <= _TOP_GRADE and tied_or_alone)):
            return f"its numbers may be scores, ranks or grades. {judgments}. For a run, {_either(layout, 'value')}"
        return None
    odd = next((query for query, each in lists.items() if not counts(-each if assumed == 3 else each)), None)
    cause = odd and f"the third column does not count 1, 2, 3 for query {shown(odd)}, so it may not hold ranks"
    if assumed == 3 and all(len(each) == 1 for each in lists.values()):
        cause = cause or "each query has one row, so the third column may hold ranks, scores or grades"
    if assumed == 4 and all(set(own[0]["id"][:2].to_pylist()) <= {"0", "Q0"} for own in pieces.values()):
        return f"the second column is always 0, as in TREC's judgments. {judgments}"
    return cause and f"{cause}. {judgments}. For a run, {_either(layout, 3)}"


def _either(layout: Layout, column: int | str) -> str:
    return (
        f"add `{layout.option('rank', column)}` if lower is better, or `{layout.option('score', column)}` if higher is"
    )


def _blocks(path: Path, layout: Layout, unused: _Unused) -> Iterator[tuple[Any, Any]]:
    """Each block's query ids, dictionary-encoded, and its documents and scores."""
    if suffix(path) in _RECORDS:
        yield from _table(path, layout, unused)
        return
    with open_text(path, RUN.max_bytes) as text:
        head = head_of(path, text)
        first = next((at for at, line in enumerate(head[:_HEAD_LINES]) if _RESULT.match(line)), None)
        told = layout.numbered or "" in layout.named.values()
        short, width = _short_lines(head)
        in_cells = not width and (short or (first is None and any(map(_CELLS.match, head[:_HEAD_LINES]))))
        if told or in_cells or has_header(path, head, layout):
            yield from _table(path, layout, unused)
            return
        if width:
            first, unused.assumed, unused.scored, unused.order = None, width, width == 4, width
        # A title is skipped, but a first result that is broken is not.
        titles = [at for at, line in enumerate(head[: first or 0]) if not _NEARLY.match(line)]
        for at in titles:
            if not head[at].startswith("#"):
                check_title(path, at + 1, head[at], head[first or 0], layout)
                if head[at].strip():
                    unused.report(passed_over(f"{path}, line {at + 1}", "this is taken for a title, and is not read"))
        block, first_line = "".join("\n" if at in titles else line for at, line in enumerate(head)), 1
        with ThreadPoolExecutor(_PARSERS, "ranktrace-parser") as parsers:
            parsing: deque[Future[tuple[Any, Any]]] = deque()
            while block := block + text.read(_BLOCK) + text.readline():
                parsing.append(parsers.submit(_parse, path, block, first_line, width, unused))
                block, first_line = "", first_line + block.count("\n")
                if len(parsing) > _PARSERS:
                    yield parsing.popleft().result()
            yield from (each.result() for each in parsing)


def _short_lines(head: list[str]) -> tuple[bool, int | None]:
    """Whether most lines are `query document rank [score]`, and their width if blanks alone split them all alike."""
    lines = [line for line in head[: 10 * _HEAD_LINES] if line.strip() and not line.startswith("#")]
    for mark, short in _SHORT.items():
        fitting = [line for line in lines if short.fullmatch(" ".join(line.split()) if mark == " " else line)]
        if len(fitting) * 2 > len(lines):
            widths = {len(line.split()) for line in lines}
            widths |= {line.strip().count(mark) + 1 for line in lines if mark != " "}
            plain = mark.isspace() and len(fitting) == len(lines) and not any('"' in line for line in lines)
            return True, widths.pop() if plain and len(widths) == 1 else None
    return False, None


def _table(path: Path, layout: Layout, unused: _Unused) -> Iterator[tuple[Any, Any]]:
    found = records(path, layout, unused.report)
    if (first := next(found, None)) is None:
        return
    keys = {name: bare(str(key)) for key, name in first.names.items()}
    unused.scored = "score" in keys or "rank" not in keys
    if not (layout.is_told("score") or layout.is_told("rank")):
        if first.by_position:
            unused.assumed = len(keys) if len(keys) < 6 and not layout.numbered else None
        elif not unused.scored or keys.get("score") == "value":
            unused.assumed = "value" if unused.scored else "rank"
        elif keys.get("score") == "score" and "rank" not in keys:
            unused.assumed = "score"
        if "score" in keys and "remark" not in keys:
            unused.order = len(keys) if first.by_position else keys["score"]
    rows = (_row(record, unused) for record in chain([first], found))
    while block := list(islice(rows, _BLOCK // 32)):
        names, ids, scores, ranks = zip(*block, strict=True)
        columns = {"id": pa.array(ids, pa.large_string()), "score": pa.array(scores, pa.float64())}
        queries = pa.array(names).dictionary_encode()
        if unused.assumed == 4:
            columns["rank"] = pa.array([float(rank) if rank.isdecimal() else 0.0 for rank in ranks])
        if not unused.falling:
            unused.compare(queries, pa.array(ranks), columns["score"])
        yield queries, pa.record_batch(columns)


def _row(record: Record, unused: _Unused) -> tuple[str, str, float, str]:
    fields, layout = record.fields, record.layout
    unused.columns.update((key, None) for key in record.rest if bare(str(key)) not in _BESIDE)
    if len(unused.tags) < 2 and not is_blank(fields.get("tag")):
        unused.tags.add(str(fields["tag"]))
    name = "score" if unused.scored else "rank"
    try:
        query = record.identifier("query", "query id")
        document = record.identifier("document", "document id (doc_id)")
        f"{query}{document}".encode()  # Raises for half of a JSON surrogate pair, which Arrow cannot hold.
        if not re.match(_NUMBER, written := str(fields.get(name, "")).strip()):
            cause = f"{shown(written)} is not a number" if written else "is missing"
            remedy = f"Give each result a `{name}`" if name in fields else layout.remedy([name], record.rest)
            raise ValueError(f"the {name} {cause}. {remedy}")
        number = float(written.replace(",", "."))
        if number % 1 and not (unused.scored or unused.assumed == 3 or layout.is_told("rank")):
            key = next(key for key, field in record.names.items() if field == "rank")
            raise ValueError(f"the rank {shown(written)} is a fraction. To read it, {_either(layout, key)}")
    except ValueError as error:
        raise InputError(f"{record.where}: {error}.") from None
    return query, document, number if unused.scored else -number, ascii(fields.get("rank")).strip("'")


def _parse(path: Path, block: str, first_line: int, width: int | None, unused: _Unused) -> tuple[Any, Any]:
    """`width` is that of MS MARCO's or ColBERT's lines, and None for TREC's."""
    encoded = f"\n{block}\n".encode()
    octets = np.frombuffer(encoded, np.uint8)
    blank = octets <= ord(" ")
    edges = np.flatnonzero(blank[:-1] != blank[1:]) + 1
    # The text itself, uncopied, as an array in which fields and the gaps between them take turns.
    buffers = [None, pa.py_buffer(np.append(edges, len(encoded))), pa.py_buffer(encoded)]
    parts = pa.Array.from_buffers(pa.large_string(), len(edges), buffers)
    breaks = np.flatnonzero(octets == ord("\n"))
    firsts = np.searchsorted(edges, breaks, "right")
    widths = np.diff(firsts) // 2
    rows = np.flatnonzero(widths)
    rows = rows[octets[edges[firsts[rows]]] != ord("#")]

    def column(number: int, rows: NDArray[Any]) -> Any:
        return parts.take(firsts[rows] + 2 * number)

    def refuse(bad: NDArray[Any], cause: str) -> None:
        if len(bad):
            line = block.split("\n")[bad[0]].strip()
            raise InputError(f"{path}, line {first_line + bad[0]}: {cause} in {shown(line)}. {_FORM}. {_OTHER}.")

    def not_numbers(texts: Any) -> NDArray[np.bool_]:
        return ~np.asarray(pc.match_substring_regex(texts, _NUMBER))

    def numbers(number: int, what: str) -> Any:
        written = column(number, rows)
        try:
            found = written.cast(pa.float64())
        except pa.ArrowInvalid:
            refuse(rows[not_numbers(written)], f"the {what} is not a number")
            found = pc.replace_substring(written, ",", ".").cast(pa.float64())
        refuse(rows[np.isnan(found.to_numpy())], f"the {what} is not a number")
        return found

    if width:
        refuse(rows[widths[rows] != width], f"there are not {width} fields, as in the first line,")
        queries, ranks = column(0, rows).dictionary_encode(), numbers(2, "rank")
        if width == 3:
            return queries, pa.record_batch({"id": column(1, rows), "score": pc.negate(ranks)})
        scores = numbers(3, "score")
        if not unused.falling:
            unused.compare(queries, column(2, rows), scores)
        return queries, pa.record_batch({"id": column(1, rows), "score": scores, "rank": ranks})
    refuse(rows[widths[rows] < 5], "there are too few fields")
    # trec_eval allows words after the tag, but an id with a space in it would put the rank in the score's place.
    if len(odd := rows[widths[rows] != 6]):
        refuse(odd[not_numbers(column(3, odd))], "the rank is not a number")
    scores = numbers(4, "score")
    if (scores.to_numpy() == scores.to_numpy().round()).all():
        fractions = np.asarray(pc.match_substring_regex(column(3, rows), r"^[-+]?[0-9]*[.,][0-9]*[1-9]"))
        refuse(rows[fractions], "the rank is a fraction, as if it had changed places with the score,")
    queries = column(0, rows).dictionary_encode()
    if not unused.falling:
        unused.compare(queries, column(3, rows), scores)
    unused.tags.update(column(5, rows[widths[rows] > 5]).unique()[:2].to_pylist())
    return queries, pa.record_batch({"id": column(2, rows), "score": scores})
