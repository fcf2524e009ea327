"""Counts and totals from the columns that a reader keeps in memory. A DuckDB file is the oracle."""

import time
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from ranktrace._errors import InputError
from ranktrace._export.wire import encode_request
from ranktrace_collector import open_store
from ranktrace_collector.segments import files
from ranktrace_collector.store.interface import Deletion, Retention, RunQuery, RunRecord, Selection
from tests.collector.ingest.test_imported_traces import Application
from tests.collector.samples import DAY_MS, put, rows, search

DROPS = "SELECT operator, sum(dropped), count(*), count(error) FROM operators GROUP BY operator"


def answers(store, query):
    return sorted(rows(store, query), key=repr)


def overviews(store):
    return store.summaries(Selection(), 3), answers(store, DROPS), store.health()


def failing(ms, **fields):
    trace = search(ms, **fields)
    return trace._replace(calls=(*trace.calls[:3], trace.calls[3]._replace(name="top#2", error="KeyError")))


def test_a_reader_that_remembers_follows_what_another_process_does(db, folder):
    now = time.time_ns() // 10**6
    old, twins = search(now - 3 * DAY_MS), [search(now - 5_000), search(now - 5_000, service="news")]
    late, fast, labelled = failing(now - 2_000), search(now + DAY_MS), search(now - 900, run="r", query_id="q")
    imported = Application().retrieve("theirs").body()

    def compact(store):
        if store is not file:
            store.compact(0)

    steps = [
        lambda store: store.ingest(encode_request([old, *twins, fast, labelled, late._replace(root=None)])),
        lambda store: store.ingest(encode_request([twins[0], late._replace(calls=())]) + imported),
        lambda store: store.add_run(RunRecord("r", "base", 1), [RunQuery("q", labelled.id, {}, {})]),
        compact,
        lambda store: store.prune(Retention(max_age_ms=2 * DAY_MS)),
        lambda store: (put(store, abandoned), answers(reader, DROPS), store.discard_run("gone")),
        lambda store: store.delete(Deletion((late.id,))),
    ]
    abandoned = search(now - 800, run="gone", query_id="q")
    with open_store(db, create=True) as file, open_store(folder, create=True) as writer, open_store(folder) as reader:
        for number, step in enumerate(steps):
            step(file), step(writer)
            assert overviews(reader) == overviews(file), number
            unpublished = "SELECT run, count(*) FROM spans GROUP BY run"
            assert answers(reader, unpublished) == answers(file, unpublished), number
        assert reader.summaries(Selection(service="shop"), 99) == file.summaries(Selection(service="shop"), 99)


@pytest.fixture
def both(db, folder):
    now = time.time_ns() // 10**6
    requests = (
        [search(now - 9), search(now - 8, service="news")],
        [failing(now - 5)],
        [search(now, run="r", query_id="q")],
    )
    with open_store(db, create=True) as file, open_store(folder, create=True) as segments:
        for store in (file, segments):
            for traces in requests:
                put(store, *traces)
            store.add_run(RunRecord("r", "base", 1), [])
        yield file, segments


def test_a_query_gets_every_column_that_it_reads_however_it_names_it(both):
    file, segments = both
    every = ", ".join(f'"{name}"' for name in sorted(files.NARROW - {"head"}))
    for query in (
        f"SELECT {every} FROM spans",
        "FROM operators",
        "SELECT step FROM operators step",
        "SELECT #1, #6 FROM operators",
        "SELECT max(COLUMNS('^(tra|drop)')) FROM operators",
        "SELECT a, kind FROM operators AS renamed(a)",
        "SELECT count(*) FROM operators NATURAL JOIN candidates",
        "SELECT count(*) FROM (SELECT DISTINCT * FROM spans)",
        "SELECT sum(RETURNED), max(TRACE) FROM operators",
        "SELECT count(*) FROM operators WHERE error = 'KeyError' AND service IN ('shop', 'other') AND run IS NULL",
        "SELECT service, max(milliseconds) FROM operators WHERE time > now() - INTERVAL 1 DAY GROUP BY service;",
        "SELECT kind FROM operators a WHERE received > (SELECT min(dropped) FROM operators WHERE kind = a.kind)",
        "WITH calls AS MATERIALIZED (FROM operators) SELECT call, rank() OVER (ORDER BY parent, received) FROM calls",
        "SELECT count(*) FROM spans",
    ):
        assert answers(segments, query) == answers(file, query) != [], query


def test_the_segments_that_do_not_fit_in_memory_still_count(both, monkeypatch):
    file, segments = both
    monkeypatch.setattr(files, "_DECODED", 1)
    monkeypatch.setattr(files, "AT_ONCE", 2)
    assert answers(segments, DROPS) == answers(file, DROPS)
    assert len(segments._reader.files._decoded) == 2


def test_a_large_segment_is_decoded_only_after_a_query_went_through_it_and_is_checked(both, folder, monkeypatch):
    file, segments = both
    monkeypatch.setattr(files, "_SMALL", 0)
    kinds = "SELECT kind, count(*) FROM operators GROUP BY kind"
    for decoded in (0, 4):
        assert answers(segments, kinds) == answers(file, kinds)
        assert len(segments._reader.files._decoded) == decoded
    [path] = Path(folder).glob("spans/*/news/*.parquet")
    group, content = pq.read_metadata(path).row_group(0), bytearray(path.read_bytes())
    [column] = [each for n in range(group.num_columns) if (each := group.column(n)).path_in_schema == "dropped"]
    content[column.data_page_offset + column.total_compressed_size - 2] ^= 1
    path.write_bytes(content)
    assert answers(segments, DROPS) == answers(file, DROPS.replace("GROUP", "WHERE service != 'news' GROUP"))
    assert not path.exists() and len(segments.damage()) == 1


def test_an_overview_reads_no_segment_a_second_time(both, monkeypatch):
    _, segments = both
    first = answers(segments, DROPS)
    for name in ("read", "_read_columns"):
        monkeypatch.setattr(files.Files, name, _only_runs(getattr(files.Files, name)))
    assert answers(segments, DROPS) == first


def _only_runs(read):
    def reading(self, segment, *more):
        assert getattr(segment, "name", segment).startswith("runs/")
        return read(self, segment, *more)

    return reading


def test_a_query_that_is_refused_is_not_planned_either(both):
    for query, reason in (
        ("SELECT kind FROM operators; DROP VIEW operators", "only one SELECT"),
        ("SELECT knd FROM operators", "knd"),
    ):
        with pytest.raises(InputError, match=reason) as refused:
            rows(both[1], query)
        assert "EXPLAIN" not in str(refused.value)
