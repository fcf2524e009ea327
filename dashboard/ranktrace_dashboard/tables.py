"""Tables on a phone. One with many columns folds each row into its main cell, over its other cells with their headings.

This marks the cells, and the style sheet lays them out. It needs no script, so that a report folds too.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import partial

_MOST_COLUMNS = 3
"""As many as fit side by side on a phone."""

# Users' text is escaped, so these patterns meet only our own markup.
_TABLE = re.compile(r"<table([^>]*>\s*<thead>(.*?)</thead>)(.*?)(?=</table>)", re.DOTALL)
_ROW = re.compile(r"<tr\b.*?</tr>", re.DOTALL)
_CELL = re.compile(r"<t[hd]\b([^>]*)>(.*?)</t[hd]>", re.DOTALL)
_SPAN = re.compile(r' colspan="(\d+)"')
_MAIN = re.compile(r' class="text\b')
_TAG = re.compile(r"<[^>]*>")


def folding(html: str) -> str:
    return _TABLE.sub(_table, html)


def _table(table: re.Match[str]) -> str:
    opening, head, body = table.groups()
    headings = [_text(content) for attributes, content in _CELL.findall(head) for _ in range(_span(attributes))]
    if len(headings) <= _MOST_COLUMNS:
        return table[0]
    return f"<table data-folds{opening}{_ROW.sub(partial(_row, headings), body)}"


def _row(headings: Sequence[str], row: re.Match[str]) -> str:
    """The main cell is the row's running text, or else its first. A bar or a dash gets no mark, and is hidden."""
    cells = list(_CELL.finditer(row[0]))
    main = next((cell for cell in cells if _MAIN.search(cell[1])), cells[0])
    parts, done, column = [], 0, 0
    for cell in cells:
        span, at = _span(cell[1]), cell.start(1)
        if _text(cell[2]) not in ("", "\N{EN DASH}"):
            mark = "data-main" if cell is main else f'data-heading="{headings[column] if span == 1 else ""}"'
            parts.append(f"{row[0][done:at]} {mark}")
            done = at
        column += span
    return "".join(parts) + row[0][done:]


def _span(attributes: str) -> int:
    return int(found[1]) if (found := _SPAN.search(attributes)) else 1


def _text(content: str) -> str:
    return _TAG.sub("", content).strip().replace('"', "&#34;")
