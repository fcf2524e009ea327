"""Segments beyond the contract: several writers, compaction, kills, and copies. A DuckDB file is the oracle."""

import contextlib
import json
import math
import random
import shutil
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest

from ranktrace._errors import InputError
from ranktrace._export.wire import encode_request
from ranktrace._lineage import Feedback, HealthReport, Ranking
from ranktrace_collector import open_store
from ranktrace_collector.backup import back_up
from ranktrace_collector.segments import catalog, objects
from ranktrace_collector.segments import files as _files
from ranktrace_collector.segments.store import open_segments
from ranktrace_collector.server.app import serving
from ranktrace_collector.server.auth import Access
from ranktrace_collector.store.interface import (
    Deletion,
    Learned,
    Result,
    Retention,
    RunQuery,
    RunRecord,
    Selection,
    Unavailable,
)
from ranktrace_collector.store.schema import TABLES, VIEWS
from tests.collector.ingest.test_imported_traces import Application, one_by_one
from tests.collector.samples import DAY_MS, http, put, rows, search, spool, stored
from tests.support import cli, cli_json

HOUR_NS = 3_600 * 10**9


class Killed(BaseException):
    pass


@contextlib.contextmanager
def before_change(number, action):
    """Does something just before an object is written or deleted for that time, counted from 0."""
    changes = iter(range(10**6))

    def watched(change):
        def changing(*arguments):
            if next(changes) == number:
                action()
            return change(*arguments)

        return changing

    with pytest.MonkeyPatch.context() as patch:
        for name in ("put", "delete"):
            patch.setattr(objects._Folder, name, watched(getattr(objects._Folder, name)))
        yield


def kill():
    raise Killed


def content(store, names=(*TABLES, *VIEWS)):
    """Every table and view, but for what two stores may settle differently: the times of writing, and the heads."""
    found = {name: [] for name in names}
    for name, batch in store.dump(list(found)):
        kept = [column for column in batch.schema.names if column not in ("head", "added_ns")]
        found[name] += map(repr, batch.select(kept).to_pylist())
    return {name: sorted(own) for name, own in found.items()}


def spans(store):
    return content(store, ["spans"])


def segments(folder, kind="*"):
    return sorted(Path(folder).glob(f"{kind}/**/*.parquet"))


def physical(folder):
    return repr([pq.ParquetFile(path).read().to_pylist() for path in segments(folder)])


def pass_time(monkeypatch, nanoseconds):
    real = time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: real() + nanoseconds)


def mixed(store, now):
    """Something of every table, in segments that overlap and repeat."""
    traces = [search(now - n * DAY_MS // 3, service=service) for n in range(4) for service in ("shop", "Äpp/2")]
    put(store, *traces[:6], *(trace._replace(root=None) for trace in traces[6:]))
    put(store, *traces[4:], HealthReport("p", now * 10**6, {"recorded": 1}))
    put(store, *(Feedback(trace.id, trace.id, "a", "click", 1.0, 1) for trace in traces))
    put(store, labelled := search(now, run="r", query_id="q"))
    store.add_run(RunRecord("r", "base", 1), [RunQuery("q", labelled.id, {"a": 1}, {})])
    store.add_learned([Learned(traces[0].id, "top", ["a"], ["a"], [0.5])])
    for version in (1, 2):
        store.put_result(Result("r", "replay", "k", {"version": version}))
    store.ingest(Application().retrieve("theirs").body())
    return traces


@pytest.mark.parametrize("seed", range(3))
def test_two_writers_and_killed_compactions_give_what_a_file_does(db, folder, monkeypatch, seed):
    monkeypatch.setattr(_files, "TARGET", 12_000)
    generator, now = random.Random(seed), time.time_ns() // 10**6
    ages = [generator.choice([0, 0, 1, 3]) * DAY_MS + generator.randrange(20) for _ in range(16)]
    traces = [search(now - age, Ranking([f"only-{n}"], [0.5]), service=f"s{n % 2}") for n, age in enumerate(ages)]
    app = Application()
    for number in range(4):
        with app.span("chain", {"openinference.span.kind": "CHAIN"}):
            app.retrieve(f"theirs-{number}", query=f"q{number}").retrieve("b", query=f"q{number}")
    imported = list(one_by_one(app.body()))

    def some_spans():
        chosen = generator.sample(traces, 4)
        parts = [
            t._replace(calls=t.calls[generator.randrange(3) :], root=generator.choice([t.root] * 3 + [None]))
            for t in chosen
        ]
        notes = [Feedback(t.id, t.id, "a", "click", 1.0, 1) for t in chosen[:2]]
        body = encode_request([*parts, *notes]) + b"".join(generator.sample(imported, 2))
        return lambda store: store.ingest(body).rejected

    def a_result():
        result = Result("s", "k", generator.choice("ab"), {"trace": generator.choice(traces).id})
        return lambda store: store.put_result(result)

    def a_lesson():
        lesson = Learned(generator.choice(traces[:3]).id, "top", ["a"], ["a"], [generator.random()])
        return lambda store: store.add_learned([lesson])

    def a_deletion():
        ids = (f"only-{generator.randrange(16)}", f"theirs-{generator.randrange(8)}")
        deletion = Deletion((generator.choice(traces).id,), ids)
        return lambda store: store.delete(deletion).traces

    def retention():
        return lambda store: store.prune(Retention(max_age_ms=2 * DAY_MS)).traces

    with open_store(db, create=True) as file, open_store(folder, create=True) as one, open_store(folder) as other:
        for step in range(24):
            action = generator.choice([some_spans] * 5 + [a_result, a_lesson, a_deletion, retention])()
            assert action(generator.choice([one, other])) == action(file), step
            if step % 4 == 3:
                with contextlib.suppress(Killed), before_change(generator.randrange(25), kill):
                    generator.choice([one, other]).compact(generator.choice([0, 60_000]))
                assert spans(one) == spans(file), step
        assert content(other) == (expected := content(file))
        assert stored(other) == stored(file)
        one.compact(0)
        assert content(other, TABLES) == {table: expected[table] for table in TABLES}
        assert other.summaries(Selection(), 99) == file.summaries(Selection(), 99)


@pytest.mark.parametrize("work", ["compact", "prune", "delete"])
def test_a_kill_at_any_moment_leaves_all_or_none_of_the_traces_taken(folder, tmp_path, work):
    now = time.time_ns() // 10**6
    with open_store(folder, create=True) as store:
        traces, before = mixed(store, now), spans(store)
    act = {
        "compact": lambda store: store.compact(0),
        "prune": lambda store: store.prune(Retention(max_age_ms=DAY_MS // 2)),
        "delete": lambda store: store.delete(Deletion((traces[0].id, traces[7].id), runs=("r",))),
    }[work]
    with open_store(shutil.copytree(folder, tmp_path / "whole")) as store:
        act(store)
        after, finished = spans(store), content(store, TABLES)
    assert (before == after) == (work == "compact")
    for moment in (0, 1, 2, 3, 5, 8, 11, 14, 17):
        with open_store(shutil.copytree(folder, tmp_path / str(moment))) as store:
            with contextlib.suppress(Killed), before_change(moment, kill):
                act(store)
                break
            assert spans(store) in (before, after)
            act(store)
            assert content(store, TABLES) == finished
    assert moment >= 3


@pytest.mark.parametrize("meanwhile", ["compact", "delete", "prune"])
def test_a_compaction_that_was_overtaken_neither_repeats_nor_revives(folder, meanwhile):
    with open_store(folder, create=True) as slow, open_store(folder) as quick:
        put(slow, old := search(1, Ranking(["secret"])), kept := search(2))
        put(slow, old, kept)

        def overtake():
            if meanwhile == "delete":
                quick.delete(Deletion(documents=("secret",)))
            elif meanwhile == "prune":
                quick.prune(Retention(max_bytes=quick.prune(Retention()).used_bytes * 6 // 10))
            quick.compact(0)

        with before_change(0, overtake):
            slow.compact(0)
        expected = [old, kept] if meanwhile == "compact" else [kept]
        assert (stored(slow), slow.summaries(Selection(), 0)[0]) == (expected, len(expected))
        slow.compact(0)
        assert ("secret" in physical(folder), len(segments(folder, "spans"))) == (meanwhile == "compact", 1)


def test_a_listing_that_a_compaction_cuts_through_is_made_again(folder, monkeypatch):
    with open_store(folder, create=True) as store, open_store(folder) as other:
        put(store, trace := search())
        find = catalog._find

        def missing_both(*arguments):
            monkeypatch.setattr(catalog, "_find", find)
            other.compact(0)
            return []

        monkeypatch.setattr(catalog, "_find", missing_both)
        assert [each.id for each in store.summaries(Selection(), 1)[1]] == [trace.id]


def test_readers_beside_a_writer_compaction_and_retention_see_every_search_once(folder):
    sent, done = [], threading.Event()

    def keep_up():
        with open_store(folder) as store:
            while not done.is_set():
                store.compact()
                store.prune(Retention(max_age_ms=DAY_MS))

    with open_store(folder, create=True) as store, ThreadPoolExecutor(2) as pool:
        upkeep = [pool.submit(keep_up) for _ in range(2)]
        try:
            for _ in range(12):
                sent += [search() for _ in range(5)]
                put(store, *sent[-7:], search(1))
                assert stored(store, since_ms=2) == sorted(sent)
                assert rows(store, "SELECT count(*) FROM searches WHERE complete AND epoch_ms(time) > 1") == [
                    (len(sent),)
                ]
        finally:
            done.set()
        for each in upkeep:
            each.result()


def test_a_read_that_outlasts_the_grace_fails_and_says_why(folder, monkeypatch):
    monkeypatch.setattr("ranktrace_collector.segments.files._SMALL", 0)
    with open_store(folder, create=True) as store, open_store(folder) as other:
        put(store, search())
        parts = store.dump(["runs", "spans"])
        next(parts)
        other.compact(0)
        with pytest.raises(Unavailable, match=r"has gone.*longer --grace"):
            list(parts)


def test_a_retried_span_keeps_every_bit_of_its_scores(folder):
    scores = [-0.0, math.nan, None, 5e-324, -math.inf]
    trace = search(lane=Ranking(list("abcde"), scores))
    with open_store(folder, create=True) as store:
        put(store, trace)
        put(store, trace)
        for _ in range(2):
            (back,) = stored(store)
            assert [s and struct.pack("d", s) for s in back.calls[0].output.scores[1:]] == [
                s and struct.pack("d", s) for s in scores[1:]
            ]
            assert math.copysign(1, back.calls[0].output.scores[0]) == -1
            store.compact(0)


def test_compaction_ends_in_few_segments_that_do_not_overlap_and_then_rests(folder, monkeypatch):
    monkeypatch.setattr(_files, "TARGET", 40_000)
    generator = random.Random(1)
    with open_store(folder, create=True) as store:
        traces = [search(generator.randrange(1000)) for _ in range(60)]
        for start in range(0, 60, 2):
            put(store, *traces[start : start + 3])
        first = store.compact(0)
        assert (first.merged, first.deleted, first.waiting) == (30, 30, 0)
        store.compact(0)
        assert store.compact(0).merged == 0
        assert stored(store) == sorted(traces)
    found = [pq.ParquetFile(path).read()["time_ms"].to_pylist() for path in segments(folder, "spans")]
    assert 2 < len(found) < 10
    assert [time for times in sorted(found) for time in times] == sorted(int(t.id[:12], 16) for t in traces * 5)


def test_what_is_deleted_leaves_the_disk_and_then_the_log_empties(folder, monkeypatch):
    with open_store(folder, create=True) as store:
        mixed(store, time.time_ns() // 10**6)
        put(store, search(lane=Ranking(["secret"])), search(1, query="ancient"))
        store.ingest(Application().retrieve("secret").body())
        store.put_result(Result("production", "replay", "k", {"ranking": ["secret"]}))
        store.delete(Deletion(documents=("secret",)))
        for _ in range(2):
            store.prune(Retention(max_age_ms=DAY_MS // 2))
        expected = content(store)
        assert store.compact().waiting > 0
        assert ("secret" in physical(folder), "ancient" in physical(folder)) == (False, True)
        Path(folder, ".killed.part").touch()
        pass_time(monkeypatch, 2 * HOUR_NS)
        monkeypatch.setattr(time, "time", lambda: time.time_ns() / 1e9)
        assert store.compact().waiting == 0
        assert content(store) == expected
    assert ("secret" in physical(folder), "ancient" in physical(folder)) == (False, False)
    assert [path.suffix for path in Path(folder, "log").iterdir()] == [".horizon"]
    assert not Path(folder, ".killed.part").exists()
    assert not Path(folder, "spans", "1970-01-01T00").exists()


def test_a_read_opens_only_the_segments_of_its_time_service_or_run(folder, monkeypatch):
    hour = 3_600_000
    with open_store(folder, create=True) as store:
        put(store, *(traces := [search(n * hour + (name == "b"), service=name) for n in range(3) for name in "ab"]))
        put(store, search(hour, run="r"))
    assert [path.parent.relative_to(folder).as_posix() for path in segments(folder, "*spans")] == [
        "run_spans/r",
        *(f"spans/1970-01-01T0{n}/{name}" for n in range(3) for name in "ab"),
    ]
    opened, real = set(), objects.Objects.open
    monkeypatch.setattr(objects.Objects, "open", lambda self, name: (opened.add(name), real(self, name))[1])
    for selection, files in [
        ({"ids": (traces[0].id,)}, 1),
        ({"service": "a", "production": True}, 3),
        ({"run": "r"}, 1),
    ]:
        with open_store(folder) as store:
            opened.clear()
            assert stored(store, **selection)
        assert len(opened) == files


def test_data_moves_both_ways_and_a_late_span_still_joins(db, folder, tmp_path):
    app = Application()
    with app.span("chain", {"openinference.span.kind": "CHAIN"}):
        app.retrieve("a").retrieve("b")
    *early, late = one_by_one(app.body())
    with open_store(db, create=True) as file:
        mixed(file, time.time_ns() // 10**6)
        file.ingest(b"".join(early))
        assert back_up(file, folder) == {"traces": 11, "runs": 1}
        with open_store(folder) as store:
            assert back_up(store, tmp_path / "back.duckdb") == {"traces": 11, "runs": 1}
            with open_store(tmp_path / "back.duckdb") as back:
                assert content(store) == content(back) == content(file)
                for each in (file, store, back):
                    each.ingest(late)
                assert stored(store) == stored(back) == stored(file)
        with pytest.raises(InputError, match="nothing is overwritten"):
            back_up(file, folder)


def test_a_copy_that_fails_is_no_store_and_can_be_made_again(db, folder):
    with open_store(db, create=True) as file:
        mixed(file, time.time_ns() // 10**6)
        with pytest.raises(Killed), before_change(6, kill):
            back_up(file, folder)
        with pytest.raises(InputError, match=r"no store"), open_store(folder):
            pass
        assert back_up(file, folder)["runs"] == 1


def test_the_commands(folder, db):
    spool(folder.rstrip("/"), trace := search())
    assert cli_json("traces", "--db", folder)["traces"][0]["id"] == trace.id
    done = cli_json("compact", "--db", folder.rstrip("/"), "--grace", "0s")
    assert done.pop("used_bytes") == segments(folder)[0].stat().st_size
    assert done == {"merged": 1, "written": 1, "deleted": 1, "waiting": 0, "segments": 1}
    assert "`backup` compacts a file" in cli("compact", "--db", db, code=2).stderr


@pytest.mark.parametrize(
    ("place", "message"),
    [
        ("full", "holds other things"),
        ("with-file", r"give --db the file in it"),
        ("newer", "has format 99.*upgrade"),
        ("s3://key:opensesame@bucket/prefix", "and no more"),
        ("s3://bucket/prefix?secret_key=opensesame", "and no more"),
        ("s3://", "and no more"),
        ("full/notes.txt/", "is a file, not a folder"),
        ("\udcff/", "UTF-8"),
        ("gs://bucket/prefix", "takes a path, s3://"),
    ],
)
def test_a_place_that_is_no_store_is_refused_and_left_alone(place, message):
    files = {"full/notes.txt": "", "with-file/traces.duckdb": "", "newer/ranktrace.json": json.dumps({"format": 99})}
    for name, text in files.items():
        Path(name).parent.mkdir()
        Path(name).write_text(text)
    with pytest.raises(InputError, match=message) as refused, open_store(place, create=True):
        pass
    assert "opensesame" not in str(refused.value)
    assert sorted(path.as_posix() for path in Path().glob("*/*")) == sorted(files)


def test_a_search_sent_again_under_another_service_counts_once(folder):
    with open_store(folder, create=True) as store:
        put(store, trace := search(1), search(2))
        put(store, renamed := trace._replace(service="renamed"))
        for _ in range(2):
            assert stored(store, ids=(trace.id,)) == stored(store, service="renamed") == [renamed]
            assert (len(stored(store, service="shop")), store.summaries(Selection(), 0)[0]) == (1, 2)
            assert rows(store, "SELECT count(*) FROM operators") == [(8,)]
            store.compact(0)
        store.delete(Deletion((trace.id,)))
    assert [pq.ParquetFile(path).metadata.num_rows for path in segments(folder, "spans")] == [5]


def test_a_collector_whose_folder_is_no_longer_mounted_answers_503(folder, tmp_path):
    def send():
        headers = {"content-type": "application/x-protobuf"}
        return http(running, "POST", "/v1/traces", content=encode_request([search()]), headers=headers).status_code

    with serving(folder, Access(), port=0) as running:
        assert send() == 200
        Path(folder).rename(tmp_path / "away")
        Path(folder).mkdir()
        assert (send(), http(running, "GET", "/healthz").status_code) == (503, 503)
        assert 'status="503"} 1' in http(running, "GET", "/metrics").text
        assert list(Path(folder).iterdir()) == []


def test_a_read_whose_folder_has_gone_is_not_taken_for_finished(folder, tmp_path):
    with open_store(folder, create=True) as store:
        put(store, search())
        pages = store.traces(Selection())
        next(pages)
        Path(folder).rename(tmp_path / "away")
        with pytest.raises(Unavailable, match="is it mounted"):
            next(pages)


def test_retried_long_lists_need_not_fit_in_memory(folder):
    long = Ranking([f"{n:0200}" for n in range(1_000)])
    with open_segments(folder, create=True, memory=96 << 20) as store:
        for _ in range(25):
            traces = [search(lane=long) for _ in range(10)]
            put(store, *traces)
            put(store, *traces)
        assert sum(len(batch) for _, batch in store.dump(["spans"])) == 250 * 5


def test_sql_cannot_read_a_segment_past_the_log(folder):
    with open_store(folder, create=True) as store:
        put(store, secret := search(), search())
        store.delete(Deletion((secret.id,)))
        (path,) = segments(folder, "spans")
        stem = f"segment://{path.stat().st_size}/{path.relative_to(folder).with_suffix('')}"
        for name in (f"'{stem}.parquet'", f'"{stem}".parquet'):
            with pytest.raises(InputError, match="file"):
                rows(store, f"SELECT trace FROM {name}")


def test_a_late_old_report_does_not_take_the_new_one_with_it(folder):
    with open_store(folder, create=True) as store:
        put(store, HealthReport("p", time.time_ns(), {"recorded": 2}))
        put(store, HealthReport("p", 1, {"recorded": 1}))
        store.prune(Retention(max_age_ms=DAY_MS))
        assert [each.counts for each in store.health()] == [{"recorded": 2}]


def test_the_queries_of_a_run_that_was_never_published_leave_the_disk(folder):
    with open_store(folder, create=True) as store:
        put(store, trace := search(1, run="r"))
        with pytest.raises(Killed), before_change(1, kill):
            store.add_run(RunRecord("r", "base", 1), [RunQuery("q", trace.id, {"secret": 1}, {})])
        assert store.prune(Retention()).traces == 1
        store.compact(0)
    assert segments(folder, "run*") == []


def test_a_compaction_that_slept_until_a_removal_left_the_log_gives_up(folder, monkeypatch):
    with open_store(folder, create=True) as slow, open_store(folder) as quick:
        put(slow, gone := search(1), search(2, service="other"))
        put(slow, gone, kept := search(3))
        stored(slow)

        def sleep():
            quick.delete(Deletion((gone.id,)))
            quick.compact(0)
            pass_time(monkeypatch, 2 * HOUR_NS)
            quick.compact(0)

        with contextlib.suppress(Unavailable), before_change(0, sleep):
            slow.compact(0)
        assert stored(quick, service="shop") == [kept]


def test_long_lists_among_short_ones_are_cut_by_their_weight(folder, monkeypatch):
    monkeypatch.setattr(_files, "TARGET", 100_000)
    long = Ranking([f"document-{n}" for n in range(2_000)])
    with open_store(folder, create=True) as store:
        put(store, *(search(n, long if n < 20 else None) for n in range(200)))
        store.compact(0)
    assert max(int(path.name.split("-")[2]) for path in segments(folder)) < 2 * _files.TARGET


def test_a_folder_may_be_made_while_it_is_listed(folder):
    with open_store(folder, create=True) as store:
        put(store, trace := search())
        place = store._reader.objects
        system, failures = place._system, [FileNotFoundError()] * 2

        def get_file_info(selector):
            """As pyarrow's does when the folder is missing at its first look and there at its second."""
            if failures:
                raise failures.pop()
            return system.get_file_info(selector)

        place._system = SimpleNamespace(get_file_info=get_file_info, open_input_file=system.open_input_file)
        assert (stored(store), failures) == ([trace], [])
