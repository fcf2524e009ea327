import contextlib
import re
import socket
import subprocess
import sys

import httpx
import pytest

import ranktrace as rt
from ranktrace._errors import InputError
from ranktrace_collector import open_store
from ranktrace_collector.backup import back_up
from ranktrace_dashboard import app
from ranktrace_evaluation import evaluate
from tests.collector.samples import put, search
from tests.dashboard.test_pages import text
from tests.replay import recorded_scores
from tests.support import labelled


def test_serve_shows_several_stores_and_leaves_the_others_free(demo, tmp_path):
    other = tmp_path / "other.duckdb"
    run = evaluate(recorded_scores.search, dataset=labelled("hotpotqa-scores"), limit=3, name="real", db=other).run
    stores = [word for db in ("own.duckdb", other, demo.base_url) for word in ("--db", str(db))]
    command = [sys.executable, "-m", "ranktrace_cli", "serve", "--port", "0", *stores]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = re.search(r"http://\S+", process.stdout.readline())[0]
            with httpx.Client(base_url=url, trust_env=False, follow_redirects=True, timeout=120) as client:
                assert "These stores hold 3 runs and 100 production searches." in text(client.get("/"))
                assert client.get("/api/v1/runs/real").json()["run"] == run
                assert "wiki_search ran 100 searches" in text(client.get("/production"))
                assert "dropped by merge" in text(client.get(f"/traces/{demo.tour['example']['trace']}"))
                assert client.get("/api/v1/compare?baseline=demo&candidate=real").json()["verdict"] == "BLOCK"
                assert "Compare with demo-widened" not in text(client.get("/"))
            with open_store(other) as store:
                assert [each.id for each in store.runs()] == [run]
        finally:
            process.terminate()


def test_a_mistyped_or_repeated_store_stops_the_server(serve, tmp_path):
    with pytest.raises(InputError, match=r"typo\.duckdb"):
        serve(tmp_path / "own.duckdb", tmp_path / "typo.duckdb")
    with pytest.raises(InputError, match="given twice"):
        serve(tmp_path / "own.duckdb", tmp_path / "own.duckdb")


def test_pages_go_on_without_a_store_that_is_away_busy_or_silent(serve, tmp_path, monkeypatch):
    monkeypatch.setattr(app, "WAIT_SECONDS", 0.1)
    with open_store(own := tmp_path / "own.duckdb", create=True) as store:
        put(store, trace := search())
    with socket.create_server(("127.0.0.1", 0)) as silent, contextlib.ExitStack() as holding:
        holding.enter_context(open_store(busy := tmp_path / "busy.duckdb", create=True))
        with open_store(gone := tmp_path / "gone.duckdb", create=True):
            address = f"127.0.0.1:{silent.getsockname()[1]}"
        server = serve(own, f"http://{address}", busy, gone)
        gone.unlink()
        home = text(server.get("/").raise_for_status())
        assert "1 production search" in home
        assert re.findall(r"The store (\S+) cannot be read", home) == [address, busy.name, gone.name]
        for path in ("/production", "/compare", f"/traces/{trace.id}", "/find?q=shoes"):
            assert server.get(path).status_code == 200, path
        # It may be in one of those.
        for path in (f"/traces/{'f' * 32}", "/production?service=other"):
            assert server.get(path).status_code == 503, path
        assert "busy.duckdb cannot be read" in text(server.get("/searches?q=shoes"))
        holding.close()
        assert server.api("/runs")["unreachable"] == [address, gone.name]


def test_a_copied_run_is_listed_once_and_runs_of_one_name_can_be_told_apart(serve, tmp_path):
    lane = rt.operator("retrieve", name="lane")(lambda query: ["a"])

    def run_in(db):
        queries = [{"id": "q", "text": "x", "relevant_doc_ids": ["a"]}]
        return evaluate(lambda query: lane(query), dataset=queries, name="main", db=db).run

    old = run_in(first := tmp_path / "a" / "traces.duckdb")
    (second := tmp_path / "b" / "traces.duckdb").parent.mkdir()
    with open_store(first) as store:
        back_up(store, str(second))
    new = run_in(second)
    server = serve(first, second)
    listed = [(each["run"], each["db"]) for each in server.api("/runs")["runs"]]
    assert listed == [(new, "b/traces.duckdb"), (old, "a/traces.duckdb")]
    assert re.findall(r"Compare with main \((\w+)\)", text(server.get("/"))) == [old]
    options = set(re.findall(r"<option[^>]*>([^<]+)", server.get("/compare").text))
    assert {(words[1], words[-1]) for words in (each.split(" · ") for each in options)} == {
        (db, run) for run, db in listed
    }
    for path in (f"/runs/{new}", f"/runs/{new}/queries", f"/what-if?run={new}", f"/document?run={new}&id=a"):
        assert "b/traces.duckdb" in re.search(r'class="crumbs">.*', server.get(path).text)[0], path
