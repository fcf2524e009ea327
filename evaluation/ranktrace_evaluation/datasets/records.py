"""Every format, and records in memory, as one stream of records that know where they came from."""

from __future__ import annotations

import dataclasses
import html
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ranktrace._errors import InputError
from ranktrace_evaluation.datasets import values
from ranktrace_evaluation.datasets.delimited import table_rows
from ranktrace_evaluation.datasets.files import open_text, reading, suffix
from ranktrace_evaluation.datasets.layouts import QRELS, QUERIES, Layout, fields_of
from ranktrace_evaluation.datasets.model import Source
from ranktrace_evaluation.datasets.problems import Problem, Report, shown
from ranktrace_evaluation.datasets.trees import LINE_SUFFIXES, TREE_SUFFIXES, SeveralValues, read_tree

_TOPIC = re.compile(r"<(top|topic)\b(?:\s+number=[\"']([^\"']*)[\"'])?[^>]*>(.*?)</\1>", re.DOTALL | re.IGNORECASE)
_TOPIC_FIELD = re.compile(r"<(\w+)[^>]*>\s*(?:(?:Number|Topic|Description|Narrative):)?([^<]*)")
_LIST_OF_RECORDS = re.compile(r"\[\s*\{")

_Item = tuple[str, int, Any]


@dataclass(slots=True)
class Record:
    origin: str
    number: int
    fields: dict[str, Any]
    """The fields that the layout knows, under its names for them."""
    rest: dict[Any, Any]
    in_cells: bool = False
    """Whether it is a row of a text table, where a list has to be written into one cell."""

    @property
    def where(self) -> str:
        return f"{self.origin} {self.number}"

    def problem(self, kind: str, cause: object, *, warning: bool = False) -> Problem:
        return Problem(kind, f"{self.where}: {cause}.", "warning" if warning else "error")

    def metadata(self) -> dict[str, Any]:
        """The `metadata` field, and every field that has no other meaning."""
        extra = {str(key): values.plain(value) for key, value in self.rest.items() if not values.is_blank(value)}
        return extra | values.mapping(self.fields.get("metadata"), "metadata")


def path_of(source: Source) -> Path | None:
    return Path(source).expanduser() if isinstance(source, str | os.PathLike) else None


def name_of(source: Source, layout: Layout) -> str:
    return str(path_of(source) or f"the {layout.name} given")


def record_of(layout: Layout, origin: str, number: int, item: Mapping[Any, Any], in_cells: bool = False) -> Record:
    names = fields_of(layout, tuple(item))
    rest = {key: value for key, value in item.items() if key not in names} if len(names) < len(item) else {}
    return Record(origin, number, {name: item[key] for key, name in names.items()}, rest, in_cells)


def records(source: Source, layout: Layout, report: Report) -> Iterator[Record]:
    path = path_of(source)
    items = _in_memory(name_of(source, layout), source, layout) if path is None else _in_file(path, layout, report)
    if items is None:
        assert path is not None
        origin = f"{path}, line"
        yield from (record_of(layout, origin, line, row, True) for line, row in table_rows(path, layout, report))
        return
    for origin, number, item in items:
        if (named := _named(item, layout)) is not None:
            yield record_of(layout, origin, number, named)
        else:
            report(Problem("malformed", f"{origin} {number}: {shown(item)} is not a record. Give it named fields."))


def _named(item: Any, layout: Layout) -> Mapping[Any, Any] | None:
    if isinstance(item, Mapping):
        return item
    if dataclasses.is_dataclass(item):
        return {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
    if hasattr(item, "_fields"):
        return dict(zip(item._fields, item, strict=True))
    if hasattr(item, "model_dump"):
        return dict(item.model_dump())
    if isinstance(item, tuple | list) and len(item) in layout.headerless:
        return dict(zip(layout.headerless[len(item)], item, strict=True))
    return None


def _in_file(path: Path, layout: Layout, report: Report) -> Iterator[_Item] | None:
    """None for a table in text."""
    kind = suffix(path)
    if kind in (".xlsx", ".xls", ".ods"):
        raise InputError(f"{path} is a workbook. Save the sheet as CSV UTF-8.")
    if kind == ".parquet":
        return _parquet(path)
    with open_text(path, layout.max_bytes) as text:
        start = text.read(4096).lstrip()
        if layout is QUERIES and start.startswith("<") and kind not in TREE_SUFFIXES:
            return _topics(path, start + text.read())
    if kind in TREE_SUFFIXES or (kind in LINE_SUFFIXES and _LIST_OF_RECORDS.match(start)):
        try:
            return _in_memory(str(path), read_tree(path, layout.max_bytes), layout)
        except SeveralValues:
            return _json_lines(path, layout, report)
    return _json_lines(path, layout, report) if kind in LINE_SUFFIXES or start.startswith('{"') else None


def _in_memory(name: str, data: Any, layout: Layout) -> Iterator[_Item]:
    if isinstance(data, Mapping):
        data = next((data[key] for key in layout.sections if isinstance(data.get(key), list | Mapping)), data)
    if isinstance(data, Mapping):
        data = [data] if layout.is_header(list(data)) else [_keyed(*pair, layout) for pair in data.items()]
    elif hasattr(data, "to_pylist"):
        data = data.to_pylist()
    elif hasattr(data, "iter_rows"):
        data = data.iter_rows(named=True)
    elif hasattr(data, "iloc"):
        data = data.to_dict("records")
    if data is not None and (isinstance(data, str) or not isinstance(data, Iterable)):
        raise InputError(f"{name}: {shown(data)} is not a list of {layout.name}. Give a list of records.")
    for number, item in enumerate(() if data is None else data, 1):
        yield (f"{name}, line", item.line, item) if hasattr(item, "line") else (f"{name}, record", number, item)


def _keyed(key: Any, value: Any, layout: Layout) -> dict[Any, Any]:
    """One entry of a mapping from ids to texts, records or judgments."""
    if layout is QRELS:
        return {"query_id": key, "relevant_doc_ids": value}
    return {**value, "_id": key} if isinstance(value, Mapping) else {"id": key, "text": value}


def _json_lines(path: Path, layout: Layout, report: Report) -> Iterator[_Item]:
    origin = f"{path}, line"
    with open_text(path, layout.max_bytes) as text:
        for number, line in enumerate(text, 1):
            if line.isspace():
                continue
            try:
                item = json.loads(line)
            except (ValueError, RecursionError) as error:
                cause = f"{error.msg} at column {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
                report(Problem("malformed", f"{origin} {number}: this is not JSON ({cause}). Write one object a line."))
            else:
                yield origin, number, item


def _parquet(path: Path) -> Iterator[_Item]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    with reading(path), path.open("rb") as file:
        try:
            batches = pq.ParquetFile(file).iter_batches(batch_size=1024)
            rows = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="strict"))
            yield from ((f"{path}, row", number, row) for number, row in enumerate(rows, 1))
        except (pa.ArrowException, KeyError) as error:
            raise InputError(f"{path} cannot be read as Parquet: {error}. Export it again.") from None


def _topics(path: Path, text: str) -> Iterator[_Item]:
    """TREC topics: the classic kind leaves its tags open, so it is not XML."""
    for number, topic in enumerate(_TOPIC.finditer(text), 1):
        found = {tag.lower(): " ".join(html.unescape(body).split()) for tag, body in _TOPIC_FIELD.findall(topic[3])}
        # The early topic files pad numbers that their judgments do not.
        query_id = re.sub(r"^0+(?=[0-9]+$)", "", topic[2] or found.pop("num", ""))
        yield f"{path}, topic", number, {**found, "id": query_id}
