"""The store's tables and documented views, how they changed from format to format, and the SQL that queries share.

Columns go by name, so their order means nothing. A change to a table or a view needs an entry in `MIGRATIONS`.
A file is upgraded when it is opened for writing. Segments, and a file that is only read, stay as they are: a column
that they lack reads as its default, or is worked out from the others.
"""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import pyarrow as pa

from ranktrace.internal import TRACE_ID, InputError
from ranktrace_collector.store.interface import REVISIONS, future_ms, time_ms

RANKING = pa.struct(
    {"ids": pa.list_(pa.string()), "scores": pa.list_(pa.float64()), "omitted": pa.int64(), "unfinished": pa.bool_()}
)

SPANS = pa.schema(
    {
        # From the lineage attribute: the fields of `ingest.lineage.Decoded`.
        "trace": pa.string(),
        "position": pa.int16(),
        "parent": pa.int16(),
        "pipeline": pa.string(),
        "name": pa.string(),
        "kind": pa.string(),
        "wiring": pa.string(),
        "output": RANKING,
        "cut": RANKING,
        "inputs": pa.list_(RANKING),
        "text": pa.string(),
        "error": pa.string(),
        "complete": pa.bool_(),
        "received": pa.int64(),
        "dropped": pa.int64(),
        "run": pa.string(),
        "query_id": pa.string(),
        "operators": pa.int16(),
        "query": pa.string(),
        "query_intact": pa.bool_(),
        "labels": pa.string(),
        "documents": pa.string(),
        # From the span around it: the fields of `ingest.request.Envelope`.
        "service": pa.string(),
        "otel_trace_id": pa.string(),
        "span_id": pa.uint64(),
        "parent_span_id": pa.uint64(),
        "start_ns": pa.int64(),
        "end_ns": pa.int64(),
        # The attribute's bytes, by which reads are cut into batches.
        "size": pa.int64(),
        # The time in the trace's id. Rows arrive in roughly this order, so its zone maps do the work of an index.
        "time_ms": pa.int64(),
        # True for exactly one span of each trace, so that traces are counted without a DISTINCT.
        "head": pa.bool_(),
        # Of the output, with any candidates that were not recorded; null if its end is unknown. Asking a list for its
        # length reads all of it.
        "length": pa.int64(),
    }
)

TABLES = {
    "spans": SPANS,
    "staged": pa.schema(
        [
            *map(SPANS.field, ("service", "otel_trace_id", "span_id", "parent_span_id", "start_ns", "end_ns", "size")),
            # One of the two: the attribute of a search that crosses services, or an `ImportedSpan` as JSON.
            ("lineage", pa.binary()),
            ("piece", pa.string()),
        ]
    ),
    "notes": pa.schema(
        {
            "id": pa.string(),
            "trace": pa.string(),
            "document": pa.string(),
            "kind": pa.string(),
            "grade": pa.float64(),
            "time_ns": pa.int64(),
        }
    ),
    "reports": pa.schema(
        {"service": pa.string(), "process": pa.string(), "time_ns": pa.int64(), "counts": pa.string()}
    ),
    "runs": pa.schema({"id": pa.string(), "name": pa.string(), "created_ns": pa.int64(), "manifest": pa.string()}),
    "run_queries": pa.schema(
        {
            "run": pa.string(),
            "number": pa.int64(),
            "query_id": pa.string(),
            "trace": pa.string(),
            "judgments": pa.string(),
            "metadata": pa.string(),
            "error": pa.string(),
            "details": pa.string(),
        }
    ),
    "learned": pa.schema(
        {
            "trace": pa.string(),
            "call": pa.string(),
            "received": pa.list_(pa.string()),
            "output": pa.list_(pa.string()),
            "scores": pa.list_(pa.float64()),
            "added_ns": pa.int64(),
        }
    ),
    "results": pa.schema(
        {
            "scope": pa.string(),
            "kind": pa.string(),
            "key": pa.string(),
            "body": pa.string(),
            "created_ns": pa.int64(),
            "added_ns": pa.int64(),
        }
    ),
}

KEYS = {
    "spans": ("trace", "position"),
    "staged": ("otel_trace_id", "span_id", "lineage IS NULL"),
    "notes": ("id",),
    "reports": ("service", "process"),
    "runs": ("id",),
    "run_queries": ("run", "number"),
    "learned": ("trace", "call", "received"),
    "results": ("scope", "kind", "key"),
}
"""What no two rows of a table share."""

LISTED = "(run IS NULL OR run IN (SELECT id FROM runs))"
"""A run's traces are in no listing until it is published."""

UNDO = "undo:"
"""With a judgment's id after it, the id of the note that takes that back. So neither clocks nor order matter."""

FEEDBACK = f"(FROM notes WHERE kind != 'undo' AND ('{UNDO}' || id) NOT IN (SELECT id FROM notes WHERE kind = 'undo'))"
"""The clicks, and the judgments that were not undone. Every reader of feedback reads this in place of `notes`."""

COMPLETE = """coalesce(
    bool_and(complete) AND count(*) = max(operators) + 1 AND max(greatest(position, parent)) < max(operators), false
)"""
"""`Trace.complete`, as an aggregate over one trace's spans."""


def valid_json(column: str) -> str:
    """The column, or null where it is not JSON."""
    return f"CASE WHEN json_valid({column}) THEN {column} END"


PARENTS = f"json_extract_string({valid_json('documents')}, '$.*.parent')"
"""The documents that a trace's chunks name, as a list on its pipeline's span."""

# Python writes some JSON that DuckDB refuses. A view that used `try` would keep older DuckDBs from opening the file.
LABELS = "(CASE WHEN json_valid(labels) THEN labels END)"

REVISION_VALUES = f"json_extract_string({LABELS}, {list(REVISIONS)})"
"""The value of each of `REVISIONS`, as a list on the pipeline's span."""

OPERATOR = "CASE WHEN contains(name, '#') THEN split_part(name, '#', 1) ELSE name END"
"""A call's operator. Splitting is slow, and few calls have a number."""

_TIME = "make_timestamp(start_ns // 1000)"


def _candidates(spans: str) -> str:
    """Scores are taken by rank, since DuckDB reads every list that is unnested, even if nothing uses it."""
    return f"""
        SELECT trace, {_TIME} AS time, service, pipeline, position,
            CASE WHEN position >= 0 THEN {OPERATOR} END AS operator, name AS call, kind, rank, document,
            scores[rank] AS score, run, query_id
        FROM (
            SELECT trace, start_ns, service, pipeline, position, name, kind, run, query_id, output.scores,
                unnest(range(1, len(output.ids) + 1)) AS rank, unnest(output.ids) AS document
            FROM {spans})"""


def _apart(rows: str, condition: str) -> str:
    """The rows that meet a condition, in which each of their columns has `_span_` before its name.

    DuckDB pastes a function's argument in as it is written, so the caller's column could be taken for one of these.
    """
    renamed = rf"SELECT COLUMNS('.+') AS '_span_\0' FROM {rows}"
    return rf"SELECT COLUMNS('^_span_(.+)') AS '\1' FROM (FROM ({renamed}) WHERE {condition})"


VIEWS = {
    # Joining to the few narrow columns that need every span keeps queries and labels out of the aggregate.
    "searches": f"""
        SELECT trace, make_timestamp(coalesce(root.start_ns, first.start_ns) // 1000) AS time,
            first.service, first.pipeline, root.query, (root.end_ns - root.start_ns) / 1000000 AS milliseconds,
            len(root.output.ids) AS returned, root.operators, whole.complete, root.error,
            root.labels ->> 'version' AS version, root.labels ->> 'corpus' AS corpus,
            root.labels ->> 'index' AS "index", root.labels ->> 'model' AS model,
            root.labels -> 'metadata' AS metadata, first.run, first.query_id, first.otel_trace_id
        FROM (FROM spans WHERE head AND {LISTED}) first
        JOIN (SELECT trace, {COMPLETE} AS complete FROM spans GROUP BY trace) whole USING (trace)
        LEFT JOIN (SELECT * REPLACE ({LABELS} AS labels) FROM spans WHERE position = -1) root USING (trace)""",
    "operators": f"""
        SELECT trace, {_TIME} AS time, service, pipeline, position, {OPERATOR} AS operator,
            name AS call, kind, nullif(parent, -1) AS parent, (end_ns - start_ns) / 1000000 AS milliseconds,
            received, len(output.ids) AS returned, dropped, complete, error, text, run, query_id
        FROM spans WHERE position >= 0 AND {LISTED}""",
    "candidates": _candidates(f"spans WHERE {LISTED}"),
    "feedback": f"SELECT trace, make_timestamp(time_ns // 1000) AS time, document, kind, grade FROM {FEEDBACK}",
}

# Unlike a view, a function sees the caller's WITH clauses, unless its tables are named with their schema.
_LISTED_SPANS = f"main.spans WHERE {LISTED.replace('FROM runs', 'FROM main.runs')}"
# DuckDB applies a condition on the view's `document` only after it has made a row of every candidate.
_WITH_WANTED = _candidates(f"({_apart(_LISTED_SPANS, 'list_contains(_span_output.ids, wanted::VARCHAR)')})")

FUNCTIONS = {"candidates_of": f"(wanted) AS TABLE {_apart(f'({_WITH_WANTED})', '_span_document = wanted::VARCHAR')}"}
"""Documented table functions. They are not stored, but made for each query that names them."""


@dataclass(frozen=True)
class AddColumn:
    table: str
    name: str
    default: bool | int | float | str | None = None
    """Its value in the rows that were stored before it."""
    derived: str | None = None
    """In place of a default: SQL that works it out from the other columns of such a row."""


MAX_OMITTED = 1 << 40
"""A sender may claim so many that a sum would overflow."""
LENGTH = f"CASE WHEN NOT output.unfinished THEN len(output.ids) + least(output.omitted, {MAX_OMITTED}) END"

MIGRATIONS: dict[int, list[AddColumn]] = {
    1: [],
    2: [AddColumn("spans", "length", derived=LENGTH)],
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
        f'({added[name].derived or _default(added[name])})::{sql_type(kind)} AS "{name}"'
        if name in added
        else f'"{name}"'
        for name, kind in zip(TABLES[table].names, TABLES[table].types, strict=True)
    )


def upgrade(version: int) -> Iterator[str]:
    """The statements that bring a file of this format up to date, in one transaction."""
    for table, schema in TABLES.items():
        for name, column in _added_since(version, table).items():
            kind = sql_type(schema.field(name).type)
            yield f'ALTER TABLE {table} ADD COLUMN "{name}" {kind} DEFAULT {_default(column)}'
            if column.derived:
                yield f'UPDATE {table} SET "{name}" = {column.derived}'
    yield from create_views()
    yield f"UPDATE ranktrace SET format = {FORMAT}"


def create_views(kind: str = "") -> list[str]:
    return [f"CREATE OR REPLACE {kind} VIEW {name} AS {query}" for name, query in VIEWS.items()]


def with_added(table: str, rows: pa.RecordBatch, wanted: Collection[str]) -> pa.RecordBatch:
    """Rows from a collector, which may be of an older version and so lack some of the wanted columns."""
    for name, column in _added_since(0, table).items():
        if name in wanted and name not in rows.schema.names:
            kind = TABLES[table].field(name).type
            if column.derived:
                import duckdb  # Slow to load, and a collector's client has no other use for it.

                with duckdb.connect() as connection:
                    found = connection.from_arrow(rows).project(column.derived).to_arrow_table()
                values = found[0].combine_chunks().cast(kind)
            else:
                values = pa.repeat(pa.scalar(column.default, kind), len(rows))
            rows = rows.append_column(name, values)
    return rows


_MAX_RANGES = 8
_NEAR_MS = 1_000

ANY_OF = "(SELECT unnest(from_json(?, '[\"VARCHAR\"]')))"
"""The strings of a JSON list. Binding a Python list takes far longer."""


def among(traces: Iterable[str]) -> str:
    """A condition on `spans` that zone maps can answer: a few ranges of time, split at the widest gaps."""
    ids = sorted(filter(TRACE_ID.fullmatch, set(traces)))
    if not ids:
        return "false"
    times = [time_ms(trace) for trace in ids]
    gaps = sorted(((b - a, a, b) for a, b in pairwise(times) if b - a > _NEAR_MS), reverse=True)
    edges = sorted([times[0], times[-1], *(edge for _, *ends in gaps[: _MAX_RANGES - 1] for edge in ends)])
    ranges = " OR ".join(f"time_ms BETWEEN {a} AND {b}" for a, b in zip(edges[::2], edges[1::2], strict=True))
    near = f"({ranges})"
    if len(gaps) >= _MAX_RANGES:
        # For scattered traces: a scan applies a join on numbers before it reads the lists, and one on text after.
        near += f" AND time_ms IN (SELECT unnest(string_split('{','.join(map(str, times))}', ','))::BIGINT)"
    return f"{near} AND trace IN (SELECT unnest(string_split('{','.join(ids)}', ',')))"


def latest_first() -> str:
    """An order of times. Those in the future come last, or they would hide all that arrives until then."""
    return f"time_ms > {future_ms()}, time_ms DESC"


def newest_first() -> str:
    """An order of traces."""
    return f"{latest_first()}, trace DESC"


def feedback_order() -> str:
    """An order of `notes` in which the last one stands. One dated in the future must not overrule its corrections."""
    return f"kind = 'judgment', time_ns // 1000000 <= {future_ms()}, time_ns, id"


def literal(text: object) -> str:
    return "'" + str(text).replace("'", "''") + "'"


def sql_type(kind: pa.DataType) -> str:
    if pa.types.is_list(kind):
        return f"{sql_type(kind.value_type)}[]"
    if pa.types.is_struct(kind):
        return f"STRUCT({', '.join(f'{each.name} {sql_type(each.type)}' for each in kind)})"
    # DuckDB knows the other types by Arrow's names.
    return str(kind)
