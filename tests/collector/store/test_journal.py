"""What a collector has acknowledged is seen and deleted by every path, whether or not it has left the journal."""

import contextlib
import errno
import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from ranktrace._export.wire import encode_request
from ranktrace._lineage import Ranking
from ranktrace.internal import InputError
from ranktrace_collector import open_store
from ranktrace_collector.backup import back_up
from ranktrace_collector.connection import reach
from ranktrace_collector.store import file
from ranktrace_collector.store.database import journal_file
from ranktrace_collector.store.interface import Deletion, Retention, RunQuery, RunRecord, Selection, Unavailable
from ranktrace_collector.store.journal import Journal
from tests.collector.samples import DAY_MS, START_MS, put, rows, search, stored

SECRET = "a-secret-id"


@pytest.fixture
def store(db):
    with open_store(db, create=True) as opened:
        opened.journal_bytes = 1 << 20
        yield opened


@pytest.fixture
def crash(db, tmp_path_factory):
    """Gives a copy of the store's files as a kill would leave them."""
    return lambda: shutil.copytree(db.parent, tmp_path_factory.mktemp("crashed") / "copy") / db.name


def contents(db):
    return {path.name: path.read_bytes() for path in db.parent.rglob("*") if path.is_file()}


def full_disk(target, name):
    return mock.patch.object(target, name, side_effect=OSError(errno.ENOSPC, "No space left on device"))


def test_a_collector_answers_from_the_journal_and_keeps_only_rows_there(serve, db):
    running, trace = serve(), search()
    request = ExportTraceServiceRequest.FromString(encode_request([trace]))
    spans = request.resource_spans[0].scope_spans[0].spans
    spans[0].attributes.add(key="http.url").value.string_value = SECRET
    spans.add(trace_id=b"t" * 16, span_id=b"s" * 8).attributes.add(key="db.statement").value.string_value = SECRET
    db.chmod(0o640)
    with open_store(running.url) as remote:
        assert remote.ingest(request.SerializeToString()).stored == 5
        assert [name for name, content in contents(db).items() if trace.id.encode() in content] == [
            f"{db.name}.journal"
        ]
        assert SECRET.encode() not in journal_file(db).read_bytes()
        assert journal_file(db).stat().st_mode == db.stat().st_mode
        assert stored(remote) == [trace]
    assert not journal_file(db).exists()


@pytest.mark.parametrize("seed", range(2))
def test_spans_in_any_order_and_any_number_of_times_are_stored_once(store, crash, monkeypatch, seed):
    monkeypatch.setattr(file, "ROW_GROUP", 16)
    generator = random.Random(seed)
    traces = sorted(search(START_MS + generator.choice([n, n, DAY_MS * n])) for n in range(12))
    whole = ExportTraceServiceRequest.FromString(encode_request(traces))
    spans, sent = list(whole.resource_spans[0].scope_spans[0].spans), set()
    for step in range(40):
        start = generator.randrange(len(spans))
        chosen = generator.choices(range(start, min(start + 8, len(spans))), k=5)
        request = ExportTraceServiceRequest()
        request.resource_spans.add(resource=whole.resource_spans[0].resource).scope_spans.add().spans.extend(
            spans[n] for n in chosen
        )
        assert store.ingest(request.SerializeToString()).stored == len(set(chosen) - sent)
        sent.update(chosen)
        if step % 15 == 14:
            with open_store(crash()) as recovered:
                for each in (recovered, store):
                    counts = rows(each, "SELECT count(*), count(*) FILTER (head) FROM spans")
                    assert counts == [(len(sent), len({n // 5 for n in sent}))]
    assert put(store, *traces).duplicates == len(sent)
    assert stored(store) == traces


def test_the_journal_is_bounded(store, db):
    store.journal_bytes, sizes = 60_000, []
    for n in range(20):
        put(store, search(START_MS + n))
        sizes.append(journal_file(db).stat().st_size)
    assert max(sizes) < 60_000 + sizes[0]
    assert len(stored(store)) == 20


@pytest.mark.parametrize("read_only", [False, True])
@pytest.mark.parametrize("committed", [False, True], ids=["before the commit", "after the commit"])
def test_a_crash_loses_and_doubles_nothing(store, db, crash, tmp_path, read_only, committed):
    put(store, first := search(1))
    store.runs()
    put(store, second := search(2))
    journal = journal_file(db).read_bytes()
    if committed:
        store.runs()
    journal_file(copy := crash()).write_bytes(journal)
    with reach(copy, create=False, read_only=read_only) as recovered:
        assert stored(recovered) == [first, second]
        assert recovered.summaries(Selection(), 5)[0] == 2
        assert rows(recovered, "SELECT count(*) FROM searches") == [(2,)]
        assert rows(recovered, "SELECT count(*) FROM candidates_of('c')") == [(2,)]
        assert back_up(recovered, tmp_path / "backup.duckdb")["traces"] == 2
    assert journal_file(copy).exists() == read_only


@pytest.mark.parametrize("tear", [lambda last: last[:5], lambda last: last[:-1], lambda last: bytes(len(last))])
def test_a_torn_last_record_is_dropped_and_later_ones_are_kept(store, db, crash, tear):
    put(store, first := search(1))
    whole = journal_file(db).read_bytes()
    put(store, torn := search(2))
    journal_file(copy := crash()).write_bytes(whole + tear(journal_file(db).read_bytes()[len(whole) :]))
    with open_store(copy) as recovered:
        recovered.journal_bytes = 1 << 20
        assert put(recovered, first, torn).stored == 5
        journal = journal_file(copy).read_bytes()
    journal_file(copy := crash()).write_bytes(journal)
    with open_store(copy) as recovered:
        assert stored(recovered) == [first, torn]


@pytest.mark.parametrize(
    "damage",
    [
        lambda whole: whole.replace(b"red shoes", b"red shoos", 1),
        lambda whole: bytes([whole[0] ^ 8]) + whole[1:],
        lambda whole: whole[:5] + b"x" + whole[6:],
        lambda whole: bytes(512) + whole[512:],
    ],
    ids=["its rows", "its length", "its length, past the end", "a sector"],
)
def test_a_damaged_record_is_reported_and_the_rest_are_kept(store, crash, caplog, damage):
    put(store, search(1))
    put(store, second := search(2))
    put(store, third := search(3))
    journal = journal_file(copy := crash())
    journal.write_bytes(damage(journal.read_bytes()))
    with open_store(copy) as recovered:
        assert stored(recovered) == [second, third]
    assert "is damaged" in caplog.text


def test_a_write_that_is_not_synced_is_refused_and_can_be_sent_again(store, crash):
    put(store, first := search(1))
    with full_disk(os, "fsync"), pytest.raises(Unavailable, match="No space"):
        put(store, second := search(2))
    assert put(store, second).stored == 5
    with open_store(crash()) as recovered:
        assert stored(recovered) == stored(store) == [first, second]


@pytest.mark.parametrize("failing", ["commit", "clear"])
def test_reads_go_on_when_the_journal_cannot_be_taken_in(store, failing):
    put(store, trace := search())
    target = (file, "insert") if failing == "commit" else (Journal, "clear")
    with mock.patch.object(*target, side_effect=Unavailable("the disk is full")):
        assert stored(store) == [trace]
        assert put(store, trace).duplicates == 5
        with pytest.raises(Unavailable):
            store.delete(Deletion(traces=(trace.id,)))
    assert rows(store, "SELECT count(*) FROM spans") == [(5,)]


def test_a_read_does_not_wait_for_a_busy_writer(store, monkeypatch):
    monkeypatch.setattr(file, "_WRITER_SECONDS", 0)
    put(store, trace := search())
    with ThreadPoolExecutor(1) as pool, store.database.write_lock:
        assert pool.submit(stored, store).result(60) == [trace]


@pytest.mark.parametrize("crashed", [False, True])
@pytest.mark.parametrize("refused", [False, True])
def test_deleted_text_survives_in_no_file(store, db, crash, crashed, refused):
    put(store, kept := search(1))
    with contextlib.ExitStack() as stack:
        if refused:
            stack.enter_context(full_disk(os, "fsync"))
            stack.enter_context(pytest.raises(Unavailable))
        put(store, search(2, Ranking([SECRET])))
    db = crash() if crashed else db
    assert SECRET.encode() in journal_file(db).read_bytes()
    with open_store(db) if crashed else contextlib.nullcontext(store) as opened:
        opened.delete(Deletion(documents=(SECRET,)))
        assert not [name for name, content in contents(db).items() if SECRET.encode() in content]
        assert stored(opened) == [kept]


def test_retention_reaches_the_journal(store):
    put(store, search(1), young := search())
    assert store.prune(Retention(max_age_ms=DAY_MS)).traces == 1
    assert stored(store) == [young]


def test_a_new_store_does_not_inherit_the_journal_of_a_removed_one(store, crash):
    put(store, search())
    (copy := crash()).unlink()
    with open_store(copy, create=True) as fresh:
        assert stored(fresh) == []


@pytest.mark.parametrize("left", ["journal", "wal"])
def test_a_backup_does_not_inherit_the_logs_of_a_removed_store(store, tmp_path_factory, left):
    put(store, search())
    folder = tmp_path_factory.mktemp("removed")
    (log := folder / f"copy.duckdb.{left}").write_bytes(b"another store's searches")
    with pytest.raises(InputError, match=log.name):
        back_up(store, folder / "copy.duckdb")
    assert list(folder.iterdir()) == [log]


@contextlib.contextmanager
def overtaken(store, write):
    """The next read is held up after its look at the journal, while `write` runs."""
    cursor = store.database.cursor

    def late():
        store.database.cursor = cursor
        write()
        return cursor()

    with mock.patch.object(store.database, "cursor", late):
        yield


def test_a_read_that_writes_overtake_sees_no_part_of_a_search(store, monkeypatch):
    monkeypatch.setattr(file, "ROW_GROUP", 8)
    with overtaken(store, lambda: [put(store, search(n)) for n in range(3)]):
        assert rows(store, "SELECT complete FROM searches") == [(True,), (True,)]


def test_a_backup_that_a_run_overtakes_has_its_searches(store, tmp_path):
    def evaluate():
        put(store, trace := search(run="r", query_id="q"))
        store.add_run(RunRecord("r", "baseline", 1), [RunQuery("q", trace.id, {"b": 1}, {})])

    with overtaken(store, evaluate):
        assert back_up(store, tmp_path / "backup.duckdb") == {"traces": 1, "runs": 1}
