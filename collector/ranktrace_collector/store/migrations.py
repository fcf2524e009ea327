"""What each format of the store added to the one before.

A file is upgraded when it is opened for writing. Segments, and a file that is only read, stay as they are: a column
that they lack reads as its default.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa

from ranktrace.internal import InputError
from ranktrace_collector.store.schema import TABLES, VIEWS, literal, sql_type


@dataclass(frozen=True)
class AddColumn:
    table: str
    name: str
    default: bool | int | float | str | None = None
    """Its value in the rows that were stored before it."""


MIGRATIONS: dict[int, list[AddColumn]] = {
    1: [],
}
"""By the format that each makes. One that changes only views adds no column. A released entry never changes."""

FORMAT = max(MIGRATIONS)


def readable(place: object, version: object) -> int:
    """The format of a store, unless this version does not know it."""
    if type(version) is not int or version not in MIGRATIONS:
        raise InputError(f"{place} has format {version}, and this version reads up to {FORMAT}; upgrade ranktrace")
    return version


def _added_since(version: int, table: str) -> dict[str, AddColumn]:
    later = (each for made, columns in MIGRATIONS.items() if made > version for each in columns)
    return {each.name: each for each in later if each.table == table}


def tables_at(version: int) -> dict[str, pa.Schema]:
    return {
        table: pa.schema(each for each in schema if each.name not in _added_since(version, table))
        for table, schema in TABLES.items()
    }


def _default(column: AddColumn) -> str:
    return "NULL" if column.default is None else literal(column.default)


def select_list(table: str, version: int) -> str:
    """The table's present columns, from rows of this format."""
    added = _added_since(version, table)
    return ", ".join(
        f'{_default(added[name])}::{sql_type(kind)} AS "{name}"' if name in added else f'"{name}"'
        for name, kind in zip(TABLES[table].names, TABLES[table].types, strict=True)
    )


def upgrade(version: int) -> Iterator[str]:
    """The statements that bring a file of this format up to date, in one transaction."""
    for table, schema in TABLES.items():
        for name, column in _added_since(version, table).items():
            kind = sql_type(schema.field(name).type)
            yield f'ALTER TABLE {table} ADD COLUMN "{name}" {kind} DEFAULT {_default(column)}'
    yield from create_views()
    yield f"UPDATE ranktrace SET format = {FORMAT}"


def create_views() -> list[str]:
    return [f"CREATE OR REPLACE VIEW {name} AS {query}" for name, query in VIEWS.items()]


def with_defaults(table: str, rows: pa.RecordBatch) -> pa.RecordBatch:
    """Rows from a collector, which may be of an older version."""
    for name, column in _added_since(0, table).items():
        if name not in rows.schema.names:
            default = pa.scalar(column.default, TABLES[table].field(name).type)
            rows = rows.append_column(name, pa.repeat(default, len(rows)))
    return rows
