"""The rows of a Parquet file or an Arrow table."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ranktrace._errors import InputError
from ranktrace_evaluation.datasets.files import MAX_LINE, check_unpacked, checked_size, in_units, reading
from ranktrace_evaluation.datasets.layouts import Layout
from ranktrace_evaluation.datasets.problems import check_columns

_BATCH = 32
"""Few rows, since a file does not say how large they are once its dictionaries are expanded."""
_BYTES_PER_VALUE = 4


def parquet_rows(path: Path, layout: Layout) -> Iterator[dict[str, Any]]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    size, total = checked_size(path, layout.max_bytes), 0
    with reading(path), path.open("rb") as file:
        try:
            table = pq.ParquetFile(file)
            if table.metadata.num_rows > layout.max_records:
                raise layout.too_many(str(path))
            groups = map(table.metadata.row_group, range(table.num_row_groups))
            chunks = (group.column(at) for group in groups for at in range(group.num_columns))
            least = sum(max(chunk.total_uncompressed_size, chunk.num_values * _BYTES_PER_VALUE) for chunk in chunks)
            check_unpacked(path, size, least, layout.max_bytes)
            structs = _structs(str(path), table.schema_arrow)
            for batch in table.iter_batches(batch_size=_BATCH, use_threads=False):
                unpacked = batch.get_total_buffer_size()
                check_unpacked(path, size, total := total + unpacked, layout.max_bytes)
                if unpacked > MAX_LINE * batch.num_rows:
                    raise InputError(f"{path} has a row larger than the limit of {in_units(MAX_LINE)}. Split it.")
                yield from _rows(batch, structs)
        except MemoryError:
            raise
        except (pa.ArrowException, KeyError) as error:
            raise InputError(f"{path} cannot be read as Parquet: {error}. Export it again.") from None


def arrow_rows(name: str, table: Any) -> list[Any]:
    return _rows(table, _structs(name, table.schema)) if hasattr(table, "schema") else list(table.to_pylist())


def _structs(name: str, schema: Any) -> dict[str, list[str]]:
    """For each column of mappings, the keys that some row has a value for."""
    import pyarrow as pa

    check_columns(name, schema.names)
    return {
        column.name: [key.name for key in column.type if not pa.types.is_null(key.type)]
        for column in schema
        if pa.types.is_struct(column.type)
    }


def _rows(table: Any, structs: dict[str, list[str]]) -> list[dict[str, Any]]:
    """Arrow gives every row the keys of all rows, as nulls. They are taken out again."""
    rows: list[dict[str, Any]] = table.to_pylist(maps_as_pydicts="strict")
    for column, keys in structs.items():
        for mapping in filter(None, (row[column] for row in rows)):
            for key in keys:
                if mapping[key] is None:
                    del mapping[key]
    return rows
