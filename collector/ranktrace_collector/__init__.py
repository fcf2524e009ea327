"""OTLP receivers and the store. Users reach it through the command line or the HTTP API.

ranktrace's other packages may import the names here, which load no database, and the modules `queries`, `backup`,
`otlp_files`, `server` and `segments`.
"""

from ranktrace_collector.connection import Location, is_collector, is_segments, located, open_store, reach, shared
from ranktrace_collector.store.interface import (
    INGEST_TOKEN,
    MAX_QUERY,
    READ_TOKEN,
    REVISIONS,
    Deletion,
    Learned,
    Removed,
    Result,
    Retention,
    RunQuery,
    RunRecord,
    Selection,
    ServiceHealth,
    Store,
    TraceBatch,
    TraceSummary,
    Unavailable,
    future_ms,
    time_ms,
    uncollected,
    version_name,
)
