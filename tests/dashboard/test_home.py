"""What a newcomer meets first: tokens, the lines that send a trace, and the health of tracing."""

import html
import re
import subprocess
import sys

import pytest

from ranktrace._lineage import HealthReport
from ranktrace_collector import open_store
from tests.collector.samples import put, search
from tests.dashboard.test_pages import BROWSER, text


def test_the_first_trace_s_lines_ask_for_the_token_that_the_page_must_not_show(serve, tmp_path, monkeypatch):
    monkeypatch.delenv("RANKTRACE_INGEST_TOKEN", raising=False)
    server = serve(tmp_path / "new.duckdb", ingest_token="for-writing")
    home = server.get("/").text
    assert "for-writing" not in home
    lines = html.unescape(re.search(r"<code>(import .*?)</code>", home, re.S)[1])
    # In a session of its own it has no terminal, so the answer comes from its input.
    command = [sys.executable, "-c", lines]
    subprocess.run(command, input=b"for-writing\n", start_new_session=True, check=True, timeout=120)
    assert "1 production search" in text(server.get("/"))


def test_a_browser_without_the_token_gets_a_page_and_a_program_gets_json(serve, tmp_path):
    server = serve(tmp_path / "new.duckdb", read_token="for-reading")
    shown, plain = server.get("/", headers=BROWSER), server.get("/api/v1/runs")
    assert (shown.status_code, plain.status_code) == (401, 401)
    assert shown.headers["www-authenticate"] == plain.headers["www-authenticate"]
    assert shown.headers["content-type"].startswith("text/html") and "RANKTRACE_READ_TOKEN" in text(shown)
    assert "read token" in plain.json()["message"]

    # With no ingest token it takes nothing, so it offers neither lines to run nor judging.
    server.auth = "anyone", "for-reading"
    assert "rt.configure" not in text(server.get("/").raise_for_status())
    with open_store(server.db) as store:
        put(store, trace := search())
    assert "Not relevant" not in text(server.get(f"/traces/{trace.id}").raise_for_status())


@pytest.mark.parametrize("dropped", [0, 1])
def test_a_failed_attempt_to_send_is_trouble_only_if_something_was_lost(serve, tmp_path, dropped):
    counts = {"recorded": 1 + dropped, "delivered": 1, "export_failures": 1, "dropped": dropped}
    with open_store(db := tmp_path / "live.duckdb", create=True) as store:
        put(store, search(), HealthReport("process", 1, counts))
    server = serve(db)
    assert ("trouble" in text(server.get("/"))) == bool(dropped)
    assert "Failed attempts to send 1" in text(server.get("/production"))
