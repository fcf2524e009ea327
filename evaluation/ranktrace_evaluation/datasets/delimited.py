"""Tables in text. The separator and the header are the ones under which the expected columns appear."""

from __future__ import annotations

import contextlib
import csv
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from ranktrace._errors import InputError
from ranktrace_evaluation.datasets.files import open_text, suffix
from ranktrace_evaluation.datasets.layouts import QRELS, RUN, Layout, fields_of
from ranktrace_evaluation.datasets.problems import Problem, Report, shown

_HEAD_LINES = 100
_BLANKS = " "
_TREC_QREL = re.compile(r"\s*\S+\s+[Qq]?[0-9.]+\s+\S+\s+\S+\s*")
_FENCE = "```"
"""Left at the end of a table that was pasted from Markdown."""
_ALSO_VALUES = {"remark", "tag"}
"""Fields whose names, such as Q0, occur in rows too."""
_MAX_CELL = 2**31 - 1

Row = tuple[int, list[str]]


@dataclass(frozen=True, slots=True)
class _Shape:
    separator: str
    columns: list[str]
    first_line: int


def table_rows(path: Path, layout: Layout, report: Report) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's line number, and its cells by column name."""
    # The default of 128 kB is less than a long document.
    csv.field_size_limit(_MAX_CELL)
    with open_text(path, layout.max_bytes) as text:
        head = list(islice(text, _HEAD_LINES))
        while not any(map(str.strip, head)):
            if not (more := text.readline()):
                return
            head.append(more)
        shape = _with_header(path, head, layout) or _without_header(path, head, layout)
    with open_text(path, layout.max_bytes) as text:
        quoted = shape.separator != "\t" or _quotes_are_balanced(text)
    with open_text(path, layout.max_bytes) as text:
        width = len(shape.columns)
        unnamed = [at for at, name in enumerate(shape.columns) if not name]
        for line, cells in _rows(path, text, shape.separator, quoted):
            if line < shape.first_line or cells == shape.columns or cells == [_FENCE]:
                continue
            if len(cells) > width and any(cells[width:]):
                cause = f"{len(cells)} fields where {width} are expected. Quote any field that holds the separator"
                report(Problem("malformed", f"{path}, line {line}: {cause}."))
                continue
            if len(cells) < width:
                cells += [""] * (width - len(cells))
            row = dict(zip(shape.columns, cells, strict=False))
            if unnamed:
                del row[""]
            yield line, row


def has_header(path: Path, head: list[str], layout: Layout) -> bool:
    return _with_header(path, head, layout) is not None


def _rows(path: Path, lines: Iterable[str], separator: str, quoted: bool = True) -> Iterator[Row]:
    if separator == _BLANKS:
        yield from ((at, cells) for at, cells in enumerate(map(str.split, lines), 1) if cells and cells[0][0] != "#")
        return
    # Strict parsing is what notices a quote that is never closed, but it also refuses padding after a closed one.
    padding = re.compile(rf'(?<=[^"{separator} ]") +(?=[{separator}]|$)')
    lines = (padding.sub("", line) if quoted and '" ' in line else line for line in lines)
    reader = csv.reader(
        lines, delimiter=separator, quotechar='"' if quoted else None, skipinitialspace=True, strict=True
    )
    line = 1
    try:
        for cells in reader:
            if any(stripped := list(map(str.strip, cells))):
                yield line, stripped
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f'{path}, line {line}: a quote is unbalanced ({error}). Close it, and write a quote inside a field as "".'
        ) from None


def _quotes_are_balanced(lines: Iterable[str]) -> bool:
    """Spreadsheets quote tab-separated fields; MS MARCO and its kin do not, and their texts hold stray quotes."""
    try:
        deque(csv.reader(lines, delimiter="\t", strict=True), maxlen=0)
    except csv.Error:
        return False
    return True


def _samples(path: Path, head: list[str], layout: Layout) -> Iterator[tuple[str, list[Row]]]:
    for separator in ("\t", ";", ",", "|", *([_BLANKS] if layout in (QRELS, RUN) else [])):
        rows: list[Row] = []
        # The head may end inside a quoted field.
        with contextlib.suppress(InputError):
            rows.extend(_rows(path, head, separator, separator != "\t" or _quotes_are_balanced(head[:3])))
        yield separator, rows


def _with_header(path: Path, head: list[str], layout: Layout) -> _Shape | None:
    headers = [
        _Shape(separator, cells, line + 1)
        for separator, rows in _samples(path, head, layout)
        for line, cells in rows
        # A title's words can pass for a header, but then they are not all names of fields.
        if layout.is_header(cells) and (separator != _BLANKS or len(fields_of(layout, tuple(cells))) == len(cells))
    ]
    if not headers:
        return None
    shape = min(headers, key=lambda shape: shape.first_line)
    for name, count in Counter(shape.columns).items():
        if name and count > 1:
            raise InputError(f"{path}, line {shape.first_line - 1}: two columns are named {shown(name)}. Rename one.")
    return shape


def _without_header(path: Path, head: list[str], layout: Layout) -> _Shape:
    lines = [(at, line) for at, line in enumerate(head, 1) if line.strip() and not line.startswith("#")]
    trec = sum(1 for _, line in lines if _TREC_QREL.fullmatch(line))
    if layout is QRELS and trec * 2 > len(lines) and (suffix(path) != ".tsv" or trec == len(lines)):
        # A title is skipped, but a first judgment that is broken is not.
        first = next(at for at, line in lines if _TREC_QREL.fullmatch(line) or re.match(r"\s*\S+\s+Q?0\s", line))
        return _Shape(_BLANKS, list(layout.headerless[4]), first)
    best: tuple[int, _Shape, list[str]] | None = None
    for separator, rows in _samples(path, head, layout):
        widths = [max(at for at, cell in enumerate(cells, 1) if cell) for _, cells in rows]
        if not (tally := Counter(width for width in widths if width > 1)):
            continue
        width, votes = tally.most_common(1)[0]
        if width in layout.headerless and (best is None or votes > best[0]):
            line, cells = next(row for row, size in zip(rows, widths, strict=True) if size > 1)
            best = votes, _Shape(separator, list(layout.headerless[width]), line), cells
    at, found = lines[0] if lines else (1, head[0])
    if best is None:
        raise InputError(f"{path}, line {at}: {shown(found.strip())} is not a table of {layout.name}. {layout.hint}.")
    _, shape, cells = best
    # A header with only some of the expected names may have its columns in any order.
    if known := set(fields_of(layout, tuple(cells)).values()) - _ALSO_VALUES:
        lacking = " or ".join(name for name in layout.required[0] if name not in known)
        cause = f"the header {shown(cells)} has no {lacking} column"
        raise InputError(f"{path}, line {shape.first_line}: {cause}. {layout.hint}.")
    return shape
