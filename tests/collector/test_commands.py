"""traces, health, sql, prune, delete, backup and export."""

import contextlib
import json
import sys

import pyarrow.parquet as pq
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from ranktrace._lineage import Feedback, HealthReport, Ranking
from ranktrace._redaction import Redaction, Redactor
from ranktrace_cli.main import main
from ranktrace_collector import backup, open_store
from ranktrace_collector.store.interface import Learned, Result, RunQuery, RunRecord, Unavailable
from ranktrace_collector.store.schema import TABLES
from tests.collector.samples import put, rows, search, stored
from tests.support import cli_json


@pytest.fixture
def traces(db):
    old, labelled = search(1000), search(2000, run="r1", query_id="q")
    partial, latest = search(3000, root=None, service="news"), search(query="\x1b[2J[bold]\nshoes")
    with open_store(db, create=True) as store:
        put(store, old, labelled, partial, latest, Feedback("1", old.id, "a", "click", 1.0, 1))
        put(store, HealthReport("p", 10**18, {"recorded": 1200, "sampled_out": 7}))
        store.add_run(RunRecord("r1", "base", 1, {"k": 1}), [RunQuery("q", labelled.id, {"a": 1}, {})])
        store.add_learned([Learned(old.id, "top", ["a"], ["a"], [None])])
        store.put_result(Result("r1", "replay", "k", {"delta": 0.1}))
    return old, labelled, partial, latest


@pytest.fixture
def run(db, traces, monkeypatch, capsys):
    """The command line in this process: its output, or for a failure its message."""

    def run(*arguments, code=0):
        monkeypatch.setattr(sys, "argv", ["ranktrace", *map(str, arguments), "--db", str(db)])
        with pytest.raises(SystemExit) as ended:
            main()
        output = capsys.readouterr()
        assert ended.value.code == code, output.err
        return output.err if code else json.loads(output.out) if "--json" in arguments else output.out

    return run


def test_traces(run, traces):
    lines = run("traces").splitlines()
    assert [line.split()[0] for line in lines[1:5]] == [trace.id for trace in reversed(traces)]
    assert lines[1].endswith(r"\x1b[2J[bold] shoes")
    assert lines[2].endswith("incomplete")
    assert run("traces", "--since", "1h", "--json")["total"] == 1
    assert run("traces", "--service", "nobody") == "None of the store's 4 traces match.\n"


def test_a_real_command_works_while_the_store_is_served(db, traces, serve):
    serve()
    result = cli_json("traces", "--db", db, "--service", "shop", "--limit", 1)
    (shown,), latest = result["traces"], traces[-1]
    assert result["total"] == 3
    expected = {"id": latest.id, "otel_trace_id": latest.otel_trace_id, "query": latest.query, "complete": True}
    assert (expected | {"pipeline": "search"}).items() <= shown.items()


def test_health(run):
    lines = [" ".join(line.split()) for line in run("health").splitlines()]
    assert {"service news shop", "recorded - 1,200", "sampled out - 7", "traces in the store 1 2"} <= set(lines)
    assert run("health", "--service", "shop", "--json")["services"][0]["counts"] == {"recorded": 1200, "sampled_out": 7}


def test_sql(run):
    query = "SELECT operator, sum(dropped) AS n, min(time) AS first FROM operators GROUP BY 1 ORDER BY n DESC, 1"
    assert run("sql", query, "--limit", 1, "--json") == {
        "columns": ["operator", "n", "first"],
        "rows": [["fusion", 4, "1970-01-01 00:00:01"]],
        "truncated": True,
    }
    assert run("sql", "SELECT 'nan'::DOUBLE, 1 AS a, 2 AS a", "--json")["rows"] == [["NaN", 1, 2]]
    assert run("sql", "SELECT count(*) AS n FROM searches WHERE time > now() - INTERVAL 1 HOUR") == "n\n1\n"
    assert run("sql", "SELECT trace FROM searches WHERE false") == "trace\n"


def test_prune_and_delete(run, traces):
    assert run("delete", "--trace", traces[0].id).startswith("Deleted 1 trace. ")
    assert run("prune", "--max-age", "30d", "--json")["traces"] == 1
    assert run("delete", "--run", "base").startswith("Deleted 1 trace and 1 run (base). ")
    assert run("delete", "--doc", "d", "--json")["traces"] == 1
    assert run("traces") == "The store has no traces.\n"


def test_a_document_is_deleted_by_its_own_id_though_it_was_hashed(run, db, monkeypatch):
    hashes = Redactor().ids(["ann@example.com"]), Redactor(Redaction(id_key="key")).ids(["invoice-7"])
    with open_store(db) as store:
        put(store, *[search(lane=Ranking(ids, [1.0])) for ids in hashes])
    assert run("delete", "--doc", "ann@example.com", "--json")["traces"] == 1
    assert run("delete", "--doc", "invoice-7", "--json")["traces"] == 0
    monkeypatch.setenv("RANKTRACE_ID_KEY", "key")
    assert run("delete", "--doc", "invoice-7", "--json")["traces"] == 1


def test_bad_input_changes_nothing(run, traces, db):
    for arguments, message in [
        (["prune"], "--max-age"),
        (["prune", "--max-age", "3M"], "such as 30d"),
        (["prune", "--max-size", "20"], "such as 20GB"),
        (["delete"], "--trace, --doc or --run"),
        (["delete", "--trace", traces[0].id, "--trace", "typo"], "nothing was deleted"),
        (["delete", "--run", "nope"], "the newest are: base"),
        (["delete", "--doc", "a"], "--with-runs"),
        (["health", "--service", "nope"], "news, shop"),
        (["sql", "DROP VIEW searches"], "only one SELECT"),
        (["backup", db], "nothing is overwritten"),
        (["export", db.parent], "nothing is overwritten"),
        (["serve", "--read-only", "--max-age", "1d"], "neither receives nor deletes"),
    ]:
        assert message in run(*arguments, code=2)
    assert run("traces", "--json")["total"] == 4


@pytest.mark.parametrize("served", [False, True])
def test_backup_and_export(run, traces, db, serve, served, tmp_path):
    request = ExportTraceServiceRequest()
    waiting = request.resource_spans.add().scope_spans.add().spans.add(trace_id=b"t" * 16, span_id=b"s" * 8)
    waiting.attributes.add(key="openinference.span.kind").value.string_value = "CHAIN"
    with open_store(db) as store:
        store.ingest(request.SerializeToString())
    if served:
        serve()
    assert run("backup", "copies/one.duckdb") == "Copied 4 traces and 1 run to copies/one.duckdb.\n"
    assert [path.name for path in (tmp_path / "copies").iterdir()] == ["one.duckdb"]
    with open_store(db) as original, open_store("copies/one.duckdb") as copy:
        assert stored(copy) == stored(original)
        for table in TABLES:
            assert rows(copy, f"FROM {table}") == rows(original, f"FROM {table}") != []
    assert run("export", "out", "--json")["rows"] == {"searches": 4, "operators": 16, "candidates": 39, "feedback": 1}
    lane = pq.read_table("out/candidates.parquet", filters=[("trace", "=", traces[0].id), ("call", "=", "bm25")])
    assert lane.select(["rank", "document", "score"]).to_pydict() == {
        "rank": [1, 2, 3],
        "document": ["a", "b", "c"],
        "score": [3.0, 2.0, 1.0],
    }


@pytest.mark.parametrize("write", [backup.back_up, backup.export])
def test_an_interrupted_copy_leaves_nothing(db, traces, tmp_path, monkeypatch, write):
    with open_store(db) as store:
        dump = store.dump

        def cut_short(names):
            with contextlib.closing(dump(names)) as parts:
                yield next(parts)
                yield next(parts)
            raise Unavailable("gone")

        monkeypatch.setattr(store, "dump", cut_short)
        with pytest.raises(Unavailable):
            write(store, tmp_path / "copies" / "new")
    assert not list((tmp_path / "copies").iterdir())
