"""A result as titled sentences and tables, which the terminal and Markdown both show.

A section holds plain text, much of it users' own. Whatever shows it does the escaping: `markdown` here, and
`ranktrace_cli.output.show_sections` for the terminal.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    right: Collection[int] = ()
    """The columns of numbers."""

    @classmethod
    def of(cls, rows: Iterable[Mapping[str, str]], *, text: Collection[str] = (), keep: Collection[str] = ()) -> Table:
        """From each row's cells, by heading. The columns not named in `text` hold numbers.

        A column that no row fills is left out, unless it is named in `keep`.
        """
        records = list(rows)
        headings = dict.fromkeys(heading for record in records for heading in record)
        header = [name for name in headings if name in keep or any(record.get(name) for record in records)]
        cells = [[record.get(name, "") for name in header] for record in records]
        return cls(header, cells, [at for at, name in enumerate(header) if name not in text])


@dataclass(frozen=True)
class Section:
    """Its parts are shown in this order. One that has no more than a title is not shown."""

    title: str = ""
    sentences: Sequence[str] = ()
    """Each on a line of its own."""
    items: Sequence[str] = ()
    """A list: indented in the terminal, and bulleted in Markdown."""
    table: Table | None = None
    notes: Sequence[str] = ()
    """Sentences under the table."""
    warnings: Sequence[str] = ()
    """The terminal has them on stderr."""

    @property
    def has_body(self) -> bool:
        return bool(self.sentences or self.items or (self.table and self.table.rows) or self.notes)


def markdown(sections: Iterable[Section], title: str = "") -> str:
    blocks = [f"## {_escaped(title)}"] if title else []
    return "\n\n".join([*blocks, *(block for section in sections for block in _blocks(section))]) + "\n"


def _blocks(section: Section) -> Iterator[str]:
    if section.title and section.has_body:
        yield f"### {_escaped(section.title)}"
    yield from map(_escaped, section.sentences)
    if section.items:
        yield "\n".join(f"- {_escaped(item)}" for item in section.items)
    if (table := section.table) and table.rows:
        rule = "|" + "".join("--:|" if column in table.right else "---|" for column in range(len(table.header)))
        yield "\n".join([_row(table.header), rule, *map(_row, table.rows)])
    yield from map(_escaped, section.notes)
    if section.warnings:
        yield from _blocks(Section("Warnings", items=section.warnings))


def _row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(map(_escaped, cells))} |"


_UNPRINTABLE = re.compile(r"[\s\x00-\x1f\x7f-\x9f\ud800-\udfff]+")
_MARKUP = re.compile(r"[\\`*\[\]<|~$&]|(?<![^\W_])_|_(?![^\W_])|^[#>]|^[-+](?!\d)")
_NUMBERED = re.compile(r"^(\d+)([.)])(?= |$)")
# A code host links these even when they are escaped: mentions, issue numbers, addresses and emoji.
_LINKED = re.compile(r"@(?=[^\W\d])|(?<!\w)@|#(?=\d)|:(?=//|[\w+-]+:)|\bwww(?=\.)", re.IGNORECASE)
_LONGEST = 600


def _escaped(text: str) -> str:
    line = _UNPRINTABLE.sub(" ", text).strip()
    line = line if len(line) <= _LONGEST else f"{line[:_LONGEST]}..."
    escaped = _NUMBERED.sub(r"\1\\\2", _MARKUP.sub(r"\\\g<0>", line))
    return _LINKED.sub(r"\g<0>&#8203;", escaped)
