"""`ranktrace sql`."""

import json
import sys
from collections.abc import Iterator
from itertools import chain
from typing import Annotated, Any

import typer

from ranktrace_cli.options import Db, Json

_MAX_RESULT = 512 << 20
_Pages = Iterator[list[tuple[Any, ...]]]


def sql(
    query: Annotated[str, typer.Argument(metavar="QUERY", help="One SELECT in DuckDB's SQL; - reads it from stdin.")],
    limit: Annotated[int, typer.Option(min=0, metavar="N", help="Print at most this many rows; 0 for all.")] = 1000,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Query the views searches, operators, candidates and feedback."""
    from ranktrace._errors import InputError
    from ranktrace_cli.output import warn
    from ranktrace_collector import open_store
    from ranktrace_collector.user_sql import MAX_QUERY

    query = sys.stdin.read(MAX_QUERY + 1) if query == "-" else query
    batches, rows, size, truncated = [], 0, 0, False
    # The result is held as Arrow, so that the store is free again before a slow reader of the output is waited for.
    with open_store(db) as store:
        for batch in store.sql(query):
            truncated = 0 < limit < rows + batch.num_rows
            batches.append(batch.slice(0, limit - rows) if truncated else batch)
            rows, size = rows + batch.num_rows, size + batches[-1].nbytes
            if size > _MAX_RESULT:
                raise InputError(f"the result is over {_MAX_RESULT >> 20} MiB; narrow it, or use `ranktrace export`")
            if truncated:
                break
    if truncated:
        warn(f"only the first {limit:,} rows are shown; --limit 0 shows all")
    pages = (list(zip(*map(_values, batch.columns), strict=True)) for batch in batches if batch.num_rows)
    if as_json:
        _print_json(batches[0].schema.names, pages, truncated)
    else:
        _print_table(batches[0].schema.names, pages)


def _print_json(columns: list[str], pages: _Pages, truncated: bool) -> None:
    from ranktrace_cli.output import plain

    texts = (json.dumps(plain(rows), allow_nan=False)[1:-1] for rows in pages)
    print(f'{{"columns": {json.dumps(columns)}, "rows": [{next(texts, "")}', end="")
    for text in texts:
        print(f", {text}", end="")
    print(f'], "truncated": {json.dumps(truncated)}}}')


def _print_table(columns: list[str], pages: _Pages) -> None:
    """Each page of some thousand rows is aligned by itself."""
    from ranktrace_cli.output import table

    header = [columns]
    for rows in chain([next(pages, [])], pages):
        numbers = [i for i in range(len(columns)) if any(type(row[i]) in (int, float) for row in rows)]
        first, *rest = header + [["NULL" if value is None else str(value) for value in row] for row in rows]
        table(first, rest, right=numbers)
        header = []


def _values(column: Any) -> list[Any]:
    from ranktrace._errors import InputError

    try:
        return [_plain(value) for value in column.to_pylist()]
    except (OverflowError, ValueError) as error:
        raise InputError(f"a {column.type} value cannot be printed ({error}); cast it to VARCHAR") from None
    except MemoryError:
        raise InputError("the result's values are too large to print; narrow it") from None


def _plain(value: Any) -> Any:
    """As JSON holds it. A sum of integers arrives as a decimal."""
    from decimal import Decimal

    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Decimal):
        return int(value) if value.as_tuple().exponent == 0 else float(value)
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return list(map(_plain, value)) if isinstance(value, list | tuple) else str(value)
