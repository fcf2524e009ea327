import re
import subprocess
import sys

import httpx
import pytest

from ranktrace._errors import InputError
from ranktrace_collector import open_store
from ranktrace_evaluation import evaluate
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
